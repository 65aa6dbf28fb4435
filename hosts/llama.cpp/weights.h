// A ggml tensor as the library's weights, packed or in place.
#pragma once

#include <array>
#include <memory>

#include "library.h"

namespace moemesh::llama {

/// --pack, which the launcher passes on as MOEMESH_PACK.
enum class Packing { Auto, Off, Compact, Fast };

/// Throws for an unknown value.
Packing packing();

struct FreeWeights {
  void operator()(moemesh_weights* weights) const { moemesh_weights_free(weights); }
};
using OwnedWeights = std::unique_ptr<moemesh_weights, FreeWeights>;

/// A matrix or a stack of them, whole and row-major, in a format of the library.
bool can_be_weights(const ggml_tensor& tensor);

/// Views the tensor's data, or only has its shape and format if it has none.
OwnedWeights borrow(const ggml_tensor& tensor);

/// The packed form of one tensor, here or on several ranks. The tensor's buffer owns it, and
/// `extra` points to it.
class Packed {
 public:
  /// The MOEMESH_LAYOUT that packing() gives a tensor. Of its model, `held_bytes` are packed by
  /// now.
  static int64_t layout_for(const ggml_tensor& tensor, int64_t model_bytes, int64_t held_bytes);

  /// What the packed form of `tensor` will take.
  static int64_t bytes_for(const ggml_tensor& tensor, int64_t layout);

  /// Packs the tensor's data. One that has none yet is filled by write().
  Packed(const ggml_tensor& tensor, int64_t layout);
  /// Of experts on several ranks. A fused gate and up are cut alike, so they are two stacks there.
  /// Those of one `network` can be used in one call.
  Packed(const ggml_tensor& tensor, OwnedWeights first, OwnedWeights second, const void* network);
  Packed(const Packed&) = delete;
  Packed& operator=(const Packed&) = delete;
  ~Packed();

  /// By offsets into the tensor's original bytes. ggml lets none of them fail, so a failure makes
  /// every later use of the weights an error.
  void write(size_t offset, const void* bytes, size_t count);
  void read(size_t offset, void* bytes, size_t count);
  void fill(uint8_t byte);

  moemesh_weights* weights(int half = 0) const;
  bool is_spread() const { return is_spread_; }
  bool has_halves() const { return weights_[1] != nullptr; }
  const void* network() const { return network_; }

  /// What the fast layout takes beyond the compact one.
  int64_t extra_bytes() const { return extra_bytes_; }

  /// Of all the packed tensors in this process.
  static int64_t total_bytes();

 private:
  /// Calls visit(weights, offset in them, bytes before, count) for each part of a range.
  template <class Visit>
  void for_each_part(size_t offset, size_t count, Visit visit) const;

  std::array<OwnedWeights, 2> weights_;
  int64_t bytes_ = 0;
  int64_t extra_bytes_ = 0;
  size_t original_bytes_;
  size_t half_bytes_ = 0;  // of one matrix
  const void* network_ = nullptr;
  bool is_spread_ = false;
  bool is_damaged_ = false;
};

/// The weights of one call.
class Weights {
 public:
  Weights() = default;

  /// From `packed`, or else in place. It has all the rows of each matrix, or one half of them that
  /// begins at a multiple of kRowsPerPanel.
  Weights(const ggml_tensor& tensor, const Packed* packed, int64_t first_row, int64_t rows);

  const moemesh_weights* get() const { return weights_; }

  static constexpr int64_t kRowsPerPanel = 32;

 private:
  OwnedWeights owned_;
  const moemesh_weights* weights_ = nullptr;
};

}  // namespace moemesh::llama
