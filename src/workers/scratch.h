#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "moemesh/tensor.h"

namespace moemesh::workers {

/// Memory beyond this is freed after the call that needed it.
inline constexpr int64_t kMostKeptBytes = int64_t{256} << 20;

/// One worker's stack of buffers. The n-th buffer in use is always the same block, which only
/// grows, so steady calls neither allocate nor fault pages in.
class Scratch {
 public:
  /// What is taken from a frame is given back when the frame ends.
  class Frame {
   public:
    explicit Frame(Scratch& scratch) : scratch_(scratch), first_(scratch.in_use_) {}
    Frame(const Frame&) = delete;
    Frame& operator=(const Frame&) = delete;
    ~Frame() { scratch_.in_use_ = first_; }

    /// Uninitialised, and aligned to a cache line.
    template <class T = std::byte>
    T* take(int64_t count) {
      return reinterpret_cast<T*>(scratch_.take(count * static_cast<int64_t>(sizeof(T))));
    }
    template <class T>
    std::span<T> span(int64_t count) {
      return {take<T>(count), static_cast<size_t>(count)};
    }
    [[nodiscard]] Scratch& scratch() const { return scratch_; }
    Tensor tensor(const Dims& shape, DType dtype);

   private:
    Scratch& scratch_;
    size_t first_;
  };

  /// Grows each block to the size of its twin in `other`. Neither may have a frame.
  void grow_like(const Scratch& other);
  /// Whether a block has grown since this was last asked.
  bool has_grown();
  /// Frees what only a call of unusual size needed. There must be no frame.
  void trim();

 private:
  struct Block {
    std::shared_ptr<std::byte> memory;
    int64_t bytes = -1;
  };

  std::byte* take(int64_t bytes);
  void grow(size_t index, int64_t bytes);

  std::vector<Block> blocks_;
  size_t in_use_ = 0;
  int64_t total_bytes_ = 0;
  bool grown_ = false;
};

}  // namespace moemesh::workers
