#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "moemesh/tensor.h"
#include "program/memory.h"

namespace moemesh::api {

/// The tensors that a run is given, taken apart into what a program depends on and where their
/// memory is. It keeps its room, so that a steady caller allocates nothing.
struct Bindings {
  void clear();
  /// `tensor` must outlive the run.
  void add(const Tensor& tensor);
  /// Notes which of the leaves overlap one that is written, in `aliases` and in the key.
  void find_aliases(std::span<const int> written);

  /// Shapes, strides, formats, devices and placements, and whatever else the caller adds.
  std::vector<int64_t> key;
  /// Each is one stretch of memory: a tensor, a part of a list, a side, or a rank's piece.
  std::vector<const Tensor*> leaves;
  std::vector<const Tensor*> placed;    ///< The DistTensors, each once.
  std::vector<program::Alias> aliases;  ///< By the numbers of the leaves.

 private:
  void add_plain(const Tensor& tensor);
  void add_placed(const Tensor& tensor);

  struct Span {
    intptr_t first;
    intptr_t begin;
    intptr_t end;
    int group;
  };
  std::vector<Span> spans_;
};

}  // namespace moemesh::api
