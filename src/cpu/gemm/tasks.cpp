#include "cpu/gemm/tasks.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "core/check.h"
#include "cpu/gemm/float_rows.h"

namespace moemesh::cpu {
namespace {

// Past this many tokens, reading the weights again costs under 1% of the arithmetic.
constexpr int64_t kMostBatchTokens = 192;
// A task's outputs stay in the second-level cache until they are used.
constexpr int64_t kMostTaskOutputs = 32 << 10;
// Reading a weight from memory takes about as long as multiplying it by this many tokens.
constexpr int64_t kMemoryCost = 8;
// A few microseconds, in the units of tokens times weights.
constexpr int64_t kLeastTaskCost = 256 << 10;
// A shorter task spends much of its time waiting for memory to start. With many threads, the
// others use the bandwidth meanwhile.
constexpr int64_t kStreamingTaskCost = 8 * kLeastTaskCost;
// Some milliseconds, so that an interrupt is heard.
constexpr int64_t kMostTaskCost = 512 << 20;
// As many batches as one token makes.
constexpr int64_t kMostBatchesOfKeptTasks = 16;

/// The tasks of one product, which each run cuts anew. All the threads wait for that, so the tasks
/// of a few batches are kept for a run that has as many single tokens.
class RoutedTasks {
 public:
  RoutedTasks(Plan& plan, const RoutedBatches& batches, const ProductShape& shape)
      : batches_(batches),
        shape_(shape),
        threads_(plan.threads()),
        kept_(batches.tokens <= kMostBatchesOfKeptTasks ? most() : 0),
        room_(plan.take<Task>(most() - std::ssize(kept_))) {}

  [[nodiscard]] int64_t most() const { return shape_.most_tasks(batches_.most); }
  [[nodiscard]] int64_t weights() const { return padded(shape_.rows) * padded(shape_.depth); }
  void cut() {
    const std::span<const Batch> list = batches_.list();
    const bool may_keep = !kept_.empty() && std::ranges::all_of(list, [](const Batch& batch) {
      return batch.tokens.size() == 1;
    });
    if (may_keep && std::ssize(list) == kept_batches_) return;
    tasks_ = kept_.empty() ? room_.get() : kept_.data();
    count_ = cut_tasks(list, shape_, threads_, tasks_);
    kept_batches_ = may_keep ? std::ssize(list) : -1;
  }
  [[nodiscard]] int64_t count() const { return count_; }
  const Task& operator[](int64_t index) const { return tasks_[index]; }

 private:
  const RoutedBatches& batches_;
  ProductShape shape_;
  int threads_;
  std::vector<Task> kept_;
  Address<Task> room_;
  Task* tasks_ = nullptr;
  int64_t kept_batches_ = -1;
  int64_t count_ = 0;
};

}  // namespace

int64_t most_batches(int64_t experts, int64_t tokens) {
  return std::min(experts, tokens) + tokens / kMostBatchTokens;
}

Batch* add_batches(Batch* end, int64_t expert, Range tokens) {
  const int64_t count = ceil_div(tokens.size(), kMostBatchTokens);
  for (int64_t index = 0; index < count; ++index) {
    *end++ = {expert,
              {tokens.begin + index * tokens.size() / count,
               tokens.begin + (index + 1) * tokens.size() / count}};
  }
  return end;
}

int64_t ProductShape::most_tasks(int64_t batches) const {
  return batches * ceil_div(rows, row_unit);
}

int64_t cut_tasks(std::span<const Batch> batches, const ProductShape& shape, int threads,
                  Task* tasks) {
  const int64_t depth = shape.depth;
  const int row_unit = shape.row_unit;
  const int64_t units = ceil_div(shape.rows, row_unit);
  const auto unit_cost = [depth, row_unit](const Batch& batch) {
    return std::max(batch.tokens.size(), kMemoryCost) * row_unit * std::max<int64_t>(depth, 1);
  };
  int64_t remaining = 0;
  for (const Batch& batch : batches) remaining += units * unit_cost(batch);
  const int64_t least =
      std::max({kLeastTaskCost / shape.weight_bytes, remaining / (256 * int64_t{threads}),
                std::min(kStreamingTaskCost, 2 * remaining / threads / threads)});
  // The last batch's later work waits for these tasks, so it cannot even out their ends.
  for (size_t index = 0; index + 1 < batches.size(); ++index) {
    remaining += std::max(batches[index].tokens.size(), kMemoryCost) * shape.later_weights;
  }

  int64_t count = 0;
  for (size_t index = 0; index < batches.size(); ++index) {
    const int64_t cost = unit_cost(batches[index]);
    const int64_t most_units =
        std::max<int64_t>(kMostTaskOutputs / row_unit / batches[index].tokens.size(), 1);
    for (int64_t unit = 0; unit < units;) {
      const int64_t left = units - unit;
      int64_t taken = 1;
      // Many threads wait for hundreds of single units, which need no division.
      if (least >= 2 * cost || remaining >= 4 * cost * threads) {
        const int64_t wanted =
            std::min(std::max(least, remaining / (2 * int64_t{threads})), kMostTaskCost);
        taken = ceil_div(left, ceil_div(left, std::clamp<int64_t>(wanted / cost, 1, most_units)));
      }
      // So that one token's streams get equal shares.
      if (taken > kStreams && taken < left) taken -= taken % kStreams;
      tasks[count++] = {static_cast<int64_t>(index), {unit * row_unit, (unit + taken) * row_unit}};
      unit += taken;
      remaining -= taken * cost;
    }
  }
  return count;
}

bool is_brief(int64_t batches, int64_t tokens, int64_t weights) {
  return weights <= kLeastTaskCost / std::max<int64_t>(tokens + (kMemoryCost - 1) * batches, 1);
}

void plan_product(Plan& plan, const RoutedBatches& batches, const ProductShape& shape,
                  RunTask run) {
  auto& tasks = plan.keep<RoutedTasks>(plan, batches, shape);
  plan.step([&] { tasks.cut(); });
  plan.stage({tasks.most(), is_brief(batches.most, batches.tokens, tasks.weights()),
              [&] { return tasks.count(); }},
             [&, run = std::move(run)](int64_t index, Worker& worker) {
               run(worker.scratch(), batches.room[tasks[index].batch], tasks[index].rows);
             });
}

void plan_two_products(Plan& plan, const RoutedBatches& batches, ProductShape first_shape,
                       RunTask run_first, const ProductShape& second_shape, RunTask run_second) {
  first_shape.later_weights = second_shape.rows * second_shape.depth;
  auto& first = plan.keep<RoutedTasks>(plan, batches, first_shape);
  auto& second = plan.keep<RoutedTasks>(plan, batches, second_shape);
  const auto unfinished = plan.take<std::atomic<int>>(batches.most);
  plan.step([&, unfinished] {
    first.cut();
    second.cut();
    std::uninitialized_value_construct_n(unfinished.get(), batches.count);
    for (int64_t index = 0; index < first.count(); ++index) {
      std::atomic<int>& tasks = unfinished[first[index].batch];
      tasks.store(tasks.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }
  });
  const bool are_brief = is_brief(batches.most, batches.tokens, first.weights() + second.weights());
  plan.stage(
      {first.most() + second.most(), are_brief, [&] { return first.count() + second.count(); }},
      [&, unfinished, run_first = std::move(run_first), run_second = std::move(run_second)](
          int64_t index, Worker& worker) {
        if (index < first.count()) {
          const Task& task = first[index];
          run_first(worker.scratch(), batches.room[task.batch], task.rows);
          --unfinished[task.batch];
        } else {
          const Task& task = second[index - first.count()];
          worker.wait_until_zero(unfinished[task.batch]);
          run_second(worker.scratch(), batches.room[task.batch], task.rows);
        }
      });
}

float* take_task_sums(Scratch::Frame& frame, int64_t count) {
  // Gate and up, as many again to part a single token's, and the rows' padding.
  return frame.take<float>(std::max(count, 5 * kMostTaskOutputs));
}

}  // namespace moemesh::cpu
