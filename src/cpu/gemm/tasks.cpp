#include "cpu/gemm/tasks.h"

#include <algorithm>

#include "core/check.h"
#include "cpu/gemm/kernels/contract.h"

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

}  // namespace

Batches::Batches(Scratch::Frame& frame, int64_t experts, int64_t tokens)
    : most(std::min(experts, tokens) + tokens / kMostBatchTokens),
      list(frame.take<Batch>(most), 0) {}

void Batches::add(int64_t expert, Range tokens) {
  const int64_t count = ceil_div(tokens.size(), kMostBatchTokens);
  for (int64_t index = 0; index < count; ++index) {
    list = {list.data(), list.size() + 1};
    list.back() = {expert,
                   {tokens.begin + index * tokens.size() / count,
                    tokens.begin + (index + 1) * tokens.size() / count}};
  }
}

std::span<const Task> cut_tasks(Scratch::Frame& frame, const Batches& all, int64_t rows,
                                int64_t depth, int threads, int row_unit, int64_t later_weights) {
  const std::span<const Batch> batches = all.list;
  const int64_t units = ceil_div(rows, row_unit);
  const auto unit_cost = [depth, row_unit](const Batch& batch) {
    return std::max(batch.tokens.size(), kMemoryCost) * row_unit * std::max<int64_t>(depth, 1);
  };
  int64_t remaining = 0;
  for (const Batch& batch : batches) remaining += units * unit_cost(batch);
  const int64_t least = std::max({kLeastTaskCost, remaining / (256 * int64_t{threads}),
                                  std::min(kStreamingTaskCost, 2 * remaining / threads / threads)});
  // The last batch's later work waits for these tasks, so it cannot even out their ends.
  for (size_t index = 0; index + 1 < batches.size(); ++index) {
    remaining += std::max(batches[index].tokens.size(), kMemoryCost) * later_weights;
  }

  Task* const tasks = frame.take<Task>(all.most * units);
  size_t count = 0;
  for (size_t index = 0; index < batches.size(); ++index) {
    const int64_t cost = unit_cost(batches[index]);
    const int64_t most_units =
        std::max<int64_t>(kMostTaskOutputs / row_unit / batches[index].tokens.size(), 1);
    for (int64_t unit = 0; unit < units;) {
      const int64_t wanted =
          std::min(std::max(least, remaining / (2 * int64_t{threads})), kMostTaskCost);
      const int64_t left = units - unit;
      const int64_t parts = ceil_div(left, std::clamp<int64_t>(wanted / cost, 1, most_units));
      int64_t taken = ceil_div(left, parts);
      // So that one token's streams get equal shares.
      if (taken > kStreams && taken < left) taken -= taken % kStreams;
      tasks[count++] = {static_cast<int64_t>(index), {unit * row_unit, (unit + taken) * row_unit}};
      unit += taken;
      remaining -= taken * cost;
    }
  }
  return {tasks, count};
}

bool is_brief(const Batches& batches, int64_t weights) {
  int64_t cost = 0;
  for (const Batch& batch : batches.list) {
    cost += std::max(batch.tokens.size(), kMemoryCost) * weights;
    if (cost > kLeastTaskCost) return false;
  }
  return true;
}

float* take_task_sums(Scratch::Frame& frame, int64_t count) {
  // Gate and up, as many again to part a single token's, and the rows' padding.
  return frame.take<float>(std::max(count, 5 * kMostTaskOutputs));
}

}  // namespace moemesh::cpu
