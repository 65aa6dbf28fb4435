#pragma once

#include <cstdint>

#include "core/context.h"

namespace moemesh::workers {

/// Tasks that any number of threads may take.
class SharedWork {
 public:
  static constexpr int64_t kAll = INT64_MAX;
  /// Runs up to `most_tasks`, and returns whether any are left for this thread to take.
  virtual bool work(int64_t most_tasks) noexcept = 0;

 protected:
  ~SharedWork() = default;
};

/// Has up to `workers` threads work: the executor's, OpenMP's or the pool's. All have stopped when
/// this returns, but a host that lent none has left the tasks undone.
void share_out(SharedWork& job, int workers, const Settings& settings);

/// One round of a busy wait. Yielding now and then lets an oversubscribed machine make progress.
void relax(unsigned round);

}  // namespace moemesh::workers
