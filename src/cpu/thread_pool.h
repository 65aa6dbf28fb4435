#pragma once

#include <atomic>
#include <cstdint>

namespace moemesh::cpu {

using TaskFunction = void (*)(const void* context, int64_t task);

void run_tasks(int64_t count, TaskFunction function, const void* context);

/// Runs body(task) for every task in [0, count) on up to num_threads() threads, the caller's among
/// them. Tasks start in order. The first exception stops the rest and is rethrown here.
/// Any number of threads may call this at once, and so may a task.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); },
      &body);
}

/// Waits, without sleeping, for work that a running task is about to finish.
void wait_until_zero(const std::atomic<int>& counter);

}  // namespace moemesh::cpu
