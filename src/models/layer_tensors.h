#pragma once

#include <set>
#include <string>
#include <vector>

#include "io/model_files.h"
#include "models/layer_names.h"

namespace moemesh::io {

/// A tensor of a layer, with what a complaint about it needs.
struct NamedTensor {
  Tensor tensor;
  std::string name;
  std::string path;

  [[nodiscard]] bool defined() const { return tensor.defined(); }
  /// Throws unless the shape is `expected`, where -1 allows any size above 0.
  void require_shape(const Shape& expected, std::string_view reason) const;
};

/// Finds one layer's tensors under whichever spelling the files use, and remembers which it gave
/// out.
class LayerTensors {
 public:
  LayerTensors(const ModelFiles& model, int layer);

  /// The numbers of all the model's layers, dense ones too, in order.
  static std::vector<int> all_layers(const ModelFiles& model);

  [[nodiscard]] const LayerNames& names() const { return names_; }
  [[nodiscard]] bool is_moe() const;
  [[nodiscard]] bool has(const Spellings& spellings) const;

  /// Undefined if it is not there. A spelling with "#" gives a list of `experts` matrices.
  [[nodiscard]] NamedTensor find(const Spellings& spellings, int64_t experts = 1) const;
  /// The same, but its absence is an error.
  [[nodiscard]] NamedTensor get(const Spellings& spellings, int64_t experts = 1) const;

  /// The tensor of this name in the module of `weight`, such as its "bias"; undefined without one.
  [[nodiscard]] NamedTensor companion(const NamedTensor& weight, std::string_view leaf) const;
  /// A tensor that is no weight, as it is stored; undefined if it is not there.
  [[nodiscard]] NamedTensor find_stored(const Spellings& spellings) const;

  /// Up to the dot after the layer's number.
  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  /// By the names that Checkpoint::weight() takes.
  [[nodiscard]] const std::set<std::string>& used() const { return used_; }

 private:
  /// The full name, "#" and all; empty if no spelling is there.
  [[nodiscard]] std::string locate(const Spellings& spellings) const;
  [[nodiscard]] NamedTensor view(const std::string& name) const;
  [[nodiscard]] NamedTensor stored(const TensorInfo& info) const;

  const ModelFiles& model_;
  const LayerNames& names_;
  std::string prefix_;
  mutable std::set<std::string> used_;
};

}  // namespace moemesh::io
