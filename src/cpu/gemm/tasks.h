#pragma once

#include <cstdint>
#include <span>

#include "core/formats.h"
#include "cpu/runtime/team.h"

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

/// Room for a task's sums, from a block that the largest task fits too.
float* take_task_sums(Scratch::Frame& frame, int64_t count);

}  // namespace moemesh::cpu
