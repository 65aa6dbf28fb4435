// A ggml tensor as the library's weights, packed or in place.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "library.h"
#include "os_memory.h"

namespace moemesh::llama {

/// The packed form of one tensor, here or on the slices.
class Packed {
 public:
  /// What the packed form of `tensor` takes in a MOEMESH_LAYOUT.
  static int64_t bytes_for(const Tensor& tensor, int64_t layout);

  Packed(const Tensor& tensor, int64_t layout, moemesh_context* context);
  /// On the slices, which take the values when a program first needs them. If it `releases`, the
  /// original's pages then go back to the system.
  Packed(const Tensor& tensor, moemesh_memory_options options, bool releases);
  /// Of experts on several ranks, for write() to fill. A fused gate and up are cut alike, so they
  /// are two stacks there.
  Packed(const Tensor& tensor, OwnedWeights first, OwnedWeights second);

  /// By offsets into the tensor's original bytes. ggml lets no write fail, so after a failure every
  /// use of the weights is an error.
  void write(size_t offset, const void* bytes, size_t count) noexcept;
  void read(size_t offset, void* bytes, size_t count) const;

  void keep_original() { releases_ = false; }
  [[nodiscard]] bool lock() const { return lock_pages(memory_->data(), memory_->bytes()); }

  [[nodiscard]] moemesh_weights* weights(int half = 0) const;
  [[nodiscard]] bool is_spread() const { return !memory_; }
  [[nodiscard]] bool has_halves() const { return weights_[1] != nullptr; }

  /// What the fast layout takes beyond the compact one.
  [[nodiscard]] int64_t extra_bytes() const { return extra_bytes_; }

 private:
  /// Calls visit(weights, offset in them, bytes before, count) for each part of a range.
  template <class Visit>
  void for_each_part(size_t offset, size_t count, Visit visit) const;

  std::optional<Pages> memory_;
  std::array<OwnedWeights, 2> weights_;
  int64_t extra_bytes_ = 0;
  size_t half_bytes_ = 0;  // of one matrix
  std::span<const char> original_;
  std::atomic<bool> releases_{false};
  std::atomic<bool> is_damaged_{false};
};

/// The weights of one call.
class Weights {
 public:
  /// From `packed`, or else in place. It has all the rows of each matrix, or one half of them that
  /// begins at a multiple of kRowsPerPanel.
  Weights(const Tensor& tensor, const Packed* packed, int64_t first_row, int64_t rows);

  [[nodiscard]] const moemesh_weights* get() const { return weights_; }

  static constexpr int64_t kRowsPerPanel = 32;

 private:
  OwnedWeights owned_;
  const moemesh_weights* weights_ = nullptr;
};

}  // namespace moemesh::llama
