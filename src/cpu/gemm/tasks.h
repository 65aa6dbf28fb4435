#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "core/formats.h"
#include "workers/kernels.h"

namespace moemesh::cpu {

/// Tokens that go through one matrix together.
struct Batch {
  int64_t expert;
  Range tokens;
};

/// How many batches `tokens` can make among `experts`, however they are routed.
int64_t most_batches(int64_t experts, int64_t tokens);

/// Writes an expert's tokens as the fewest even batches whose outputs fit a thread's cache, and
/// returns their end.
Batch* add_batches(Batch* end, int64_t expert, Range tokens);

/// Whole panels of one batch's matrix.
struct Task {
  int64_t batch;
  Range rows;
};

/// The matrix that each batch is multiplied by.
struct ProductShape {
  int64_t rows;
  int64_t depth;
  int row_unit = kPanelRows;  ///< A task takes a multiple of this, which is whole panels.
  int64_t later_weights = 0;  ///< What the same stage goes on to multiply each batch by.
  int weight_bytes = 1;       ///< At least 1. Wider weights make fewer rows worth a task.

  [[nodiscard]] int64_t most_tasks(int64_t batches) const;
};

/// Cuts the batches' products into tasks, in their order, and returns how many. Tasks are cut by
/// cost, so that skewed routing spreads as evenly as any. They start long, which keeps memory
/// streaming, and shrink, so that the threads finish together.
int64_t cut_tasks(std::span<const Batch> batches, const ProductShape& shape, int threads,
                  Task* tasks);

/// Whether such batches, with `weights` values in each one's matrices, are too little to share out.
bool is_brief(int64_t batches, int64_t tokens, int64_t weights);

/// Batches that the routing decides. What they take of a plan does not depend on it.
struct RoutedBatches {
  RoutedBatches(Plan& plan, int64_t experts, int64_t most_tokens)
      : tokens(most_tokens), most(most_batches(experts, tokens)), room(plan.take<Batch>(most)) {}

  void add(int64_t expert, Range range) {
    count = add_batches(room.get() + count, expert, range) - room.get();
  }
  [[nodiscard]] std::span<const Batch> list() const { return {room.get(), room.get() + count}; }

  int64_t tokens;
  int64_t most;
  Address<Batch> room;
  int64_t count = 0;
};

/// Computes some rows of one batch's product.
using RunTask = std::function<void(Scratch& scratch, const Batch& batch, Range rows)>;

/// Adds the stages that cut and run one product of `batches`, which the plan keeps.
void plan_product(Plan& plan, const RoutedBatches& batches, const ProductShape& shape, RunTask run);

/// The same for two products in one stage. A task of the second waits only for the first's tasks
/// of its own batch, so no barrier parts the two.
void plan_two_products(Plan& plan, const RoutedBatches& batches, ProductShape first_shape,
                       RunTask run_first, const ProductShape& second_shape, RunTask run_second);

/// Room for a task's sums, from a block that the largest task fits too.
float* take_task_sums(Scratch::Frame& frame, int64_t count);

}  // namespace moemesh::cpu
