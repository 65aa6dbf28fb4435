#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/matrix.h"

namespace moemesh::cpu {

/// Tokens that go through one matrix together.
struct Batch {
  int64_t expert;
  Range tokens;
};

/// Whole panels of one batch's matrix.
struct Task {
  int64_t batch;
  Range rows;
};

/// Adds an expert's tokens as the fewest even batches whose outputs fit a thread's cache.
void add_batches(int64_t expert, Range tokens, std::vector<Batch>& batches);

/// Cuts every batch's `rows` by `depth` matrix into tasks, in the order of the batches. Tasks are
/// cut by cost, so that skewed routing spreads as evenly as any. They start long, which keeps
/// memory streaming, and shrink, so that the threads finish together.
std::vector<Task> cut_tasks(std::span<const Batch> batches, int64_t rows, int64_t depth,
                            int threads);

/// Cuts `count` items that each touch `values` values into ranges worth waking a thread for.
class Chunks {
 public:
  Chunks(int64_t count, int64_t values, int threads);

  [[nodiscard]] int64_t size() const { return size_; }
  Range operator[](int64_t index) const {
    return {index * count_ / size_, (index + 1) * count_ / size_};
  }

 private:
  int64_t count_;
  int64_t size_;
};

}  // namespace moemesh::cpu
