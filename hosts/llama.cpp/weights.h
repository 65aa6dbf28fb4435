// A ggml tensor as the library's weights, packed or in place.
#pragma once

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

/// The packed form of one tensor. The tensor's buffer owns it, and `extra` points to it.
class Packed {
 public:
  /// The MOEMESH_LAYOUT that packing() gives a tensor. Of its model, `held_bytes` are packed by
  /// now.
  static int64_t layout_for(const ggml_tensor& tensor, int64_t model_bytes, int64_t held_bytes);

  /// What the packed form of `tensor` will take.
  static int64_t bytes_for(const ggml_tensor& tensor, int64_t layout);

  /// Packs the tensor's data. One that has none yet is filled by write().
  Packed(const ggml_tensor& tensor, int64_t layout);
  Packed(const Packed&) = delete;
  Packed& operator=(const Packed&) = delete;
  ~Packed();

  /// By offsets into the tensor's original bytes. ggml lets none of them fail, so a failure makes
  /// every later use of the weights an error.
  void write(size_t offset, const void* bytes, size_t count);
  void read(size_t offset, void* bytes, size_t count);
  void fill(uint8_t byte);

  const moemesh_weights* weights() const;

  /// What the fast layout takes beyond the compact one.
  int64_t extra_bytes() const { return extra_bytes_; }

  /// Of all the packed tensors in this process.
  static int64_t total_bytes();

 private:
  OwnedWeights weights_;
  int64_t bytes_;
  int64_t extra_bytes_;
  size_t original_bytes_;
  bool is_damaged_ = false;
};

/// The weights of one call.
class Weights {
 public:
  Weights() = default;

  /// From `packed`, or else in place.
  Weights(const ggml_tensor& tensor, const Packed* packed);

  /// Keeps only these rows of each matrix. `begin` is a multiple of kRowsPerPanel.
  void keep_rows(int64_t begin, int64_t end);

  const moemesh_weights* get() const { return weights_; }

  static constexpr int64_t kRowsPerPanel = 32;

 private:
  OwnedWeights owned_;
  const moemesh_weights* weights_ = nullptr;
};

}  // namespace moemesh::llama
