#include "cpu/gemm/tasks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <queue>

namespace moemesh::cpu {
namespace {

std::vector<Task> tasks_of(const std::vector<Batch>& batches, const ProductShape& shape,
                           int threads) {
  std::vector<Task> tasks(shape.most_tasks(std::ssize(batches)));
  tasks.resize(cut_tasks(batches, shape, threads, tasks.data()));
  return tasks;
}

/// The mean load over the heaviest, when each task goes to the first free thread.
double balance(const std::vector<Batch>& batches, std::span<const Task> tasks, int threads) {
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> loads(
      {}, std::vector<int64_t>(threads));
  int64_t total = 0;
  int64_t heaviest = 0;
  for (const Task& task : tasks) {
    const int64_t work = task.rows.size() * batches[task.batch].tokens.size();
    const int64_t load = loads.top() + work;
    loads.pop();
    loads.push(load);
    total += work;
    heaviest = std::max(heaviest, load);
  }
  return static_cast<double>(total) / static_cast<double>(threads * heaviest);
}

TEST(Tasks, OneTokenOfQwen3FeedsAllOf128Threads) {
  std::vector<Batch> batches;
  for (int64_t expert = 0; expert < 8; ++expert) batches.push_back({expert, {expert, expert + 1}});
  const auto hidden = tasks_of(batches, {768, int64_t{2} * 2048}, 128);
  const auto down = tasks_of(batches, {2048, 768}, 128);
  EXPECT_EQ(hidden.size(), 192U);
  EXPECT_GE(down.size(), 500U);
  EXPECT_GE(balance(batches, hidden, 128), 0.75);
  EXPECT_EQ(balance(batches, down, 128), 1.0);
}

TEST(Tasks, SkewedRoutingSpreadsEvenlyAndCoversEveryRowOnce) {
  std::vector<Batch> batches;
  for (int64_t expert = 0; expert < 15; ++expert) batches.push_back({expert, {expert, expert + 1}});
  batches.resize(most_batches(16, 1000));
  batches.resize(add_batches(batches.data() + 15, 15, {15, 1000}) - batches.data());
  for (const int threads : {2, 16, 128}) {
    const auto tasks = tasks_of(batches, {8192, 4096}, threads);
    EXPECT_GT(balance(batches, tasks, threads), 0.9) << threads << " threads";
    std::vector<int64_t> covered(batches.size());
    for (const Task& task : tasks) {
      ASSERT_EQ(task.rows.begin, covered[task.batch]);
      covered[task.batch] = task.rows.end;
    }
    EXPECT_EQ(covered, std::vector<int64_t>(batches.size(), 8192));
  }
}

}  // namespace
}  // namespace moemesh::cpu
