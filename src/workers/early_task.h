#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/topology.h"

namespace moemesh::workers {

/// A task that a worker has taken before its stage is ready.
class EarlyTask {
 public:
  EarlyTask() = default;
  EarlyTask(int its_stage, int64_t its_task, std::span<const std::byte> weights)
      : stage(its_stage),
        task(its_task),
        weights_(weights.first(std::min<size_t>(weights.size(), topology().l2_bytes / 2))) {}

  /// Takes well under a microsecond. Returns false once there is nothing left to fetch.
  bool fetch_more() {
    constexpr size_t kStepBytes = 2 << 10;
    if (fetched_ >= weights_.size()) return false;
    for (const size_t end = std::min(fetched_ + kStepBytes, weights_.size()); fetched_ < end;
         fetched_ += 64) {
      __builtin_prefetch(&weights_[fetched_], 0, 2);
    }
    return true;
  }
  /// After other work, which has taken over the cache.
  void start_again() { fetched_ = 0; }

  int stage = -1;  ///< Negative for no task.
  int64_t task = 0;

 private:
  std::span<const std::byte> weights_;
  size_t fetched_ = 0;
};

}  // namespace moemesh::workers
