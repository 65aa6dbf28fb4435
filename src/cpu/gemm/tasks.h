#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "core/formats.h"
#include "cpu/runtime/team.h"
#include "cpu/runtime/thread_pool.h"

namespace moemesh::cpu {

/// Tokens that go through one matrix together.
struct Batch {
  int64_t expert;
  Range tokens;
};

/// What they take from a frame does not depend on the routing, so that no routing allocates.
struct Batches {
  Batches(Scratch::Frame& frame, int64_t experts, int64_t tokens);

  /// Adds an expert's tokens as the fewest even batches whose outputs fit a thread's cache.
  void add(int64_t expert, Range tokens);

  int64_t most;
  std::span<Batch> list;
};

/// Whole panels of one batch's matrix.
struct Task {
  int64_t batch;
  Range rows;
};

/// Cuts every batch's `rows` by `depth` matrix into tasks, in the order of the batches. Tasks are
/// cut by cost, so that skewed routing spreads as evenly as any. They start long, which keeps
/// memory streaming, and shrink, so that the threads finish together. They take
/// multiples of `row_unit` rows, which is whole panels. If the same job goes on to multiply each
/// batch by `later_weights` more values, they need not shrink as far.
std::span<const Task> cut_tasks(Scratch::Frame& frame, const Batches& batches, int64_t rows,
                                int64_t depth, int threads, int row_unit = kPanelRows,
                                int64_t later_weights = 0);

/// Whether the batches, with `weights` values in each one's matrices, are too little to share out.
bool is_brief(const Batches& batches, int64_t weights);

/// Runs both lists of tasks as one job, by run(its team, batch, rows). A task of the second waits
/// only for the first's tasks of its own batch, so no barrier parts the two.
template <class RunFirst, class RunSecond>
void run_chained(Team& team, const Batches& batches, bool is_brief, std::span<const Task> first,
                 const RunFirst& run_first, std::span<const Task> second,
                 const RunSecond& run_second) {
  Scratch::Frame frame(team.scratch());
  auto* unfinished = frame.take<std::atomic<int>>(batches.most);
  std::uninitialized_value_construct_n(unfinished, batches.list.size());
  for (const Task& task : first) {
    std::atomic<int>& tasks = unfinished[task.batch];
    tasks.store(tasks.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  // Tasks start in order, so whatever one waits for is already running.
  const auto run_task = [&](int64_t index, Team& alone) {
    if (index < std::ssize(first)) {
      const Task& task = first[index];
      const auto count_down = [](std::atomic<int>* counter) { --*counter; };
      const std::unique_ptr<std::atomic<int>, decltype(count_down)> even_on_error(
          &unfinished[task.batch]);
      run_first(alone, batches.list[task.batch], task.rows);
    } else {
      const Task& task = second[index - std::ssize(first)];
      wait_until_zero(unfinished[task.batch]);
      run_second(alone, batches.list[task.batch], task.rows);
    }
  };
  team.for_each(std::ssize(first) + std::ssize(second), run_task, is_brief);
}

/// Room for a task's sums, from a block that the largest task fits too.
float* take_task_sums(Scratch::Frame& frame, int64_t count);

}  // namespace moemesh::cpu
