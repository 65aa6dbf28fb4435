#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/memory.h"

namespace moemesh::cpu {

/// Memory that only grows, so that steady calls neither allocate nor fault pages in.
class Scratch {
 public:
  /// Room for `count` values. What it held before may be lost.
  template <class T = std::byte>
  T* reserve(int64_t count) {
    const int64_t bytes = count * static_cast<int64_t>(sizeof(T));
    if (bytes > capacity_) {
      capacity_ = -1;
      memory_.reset();
      memory_ = allocate_host(bytes);
      capacity_ = bytes;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  std::shared_ptr<std::byte> memory_;
  int64_t capacity_ = -1;
};

/// The scratch that all threads of one call share. The process keeps one between calls, however
/// many threads have called.
class Workspace {
 public:
  Workspace() : scratch_(spare_.exchange(nullptr)) {
    if (!scratch_) scratch_ = std::make_unique<Scratch>();
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { scratch_.reset(spare_.exchange(scratch_.release())); }

  std::byte* reserve(int64_t bytes) { return scratch_->reserve(bytes); }

 private:
  static inline std::atomic<Scratch*> spare_{nullptr};
  std::unique_ptr<Scratch> scratch_;
};

/// An odd number of cache lines, so that neighbouring rows do not compete for one cache set.
constexpr int64_t spread_row_bytes(int64_t bytes) { return ((bytes + 63) / 64 | 1) * 64; }

}  // namespace moemesh::cpu
