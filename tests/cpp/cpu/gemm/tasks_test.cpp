#include "cpu/gemm/tasks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <queue>

namespace moemesh::cpu {
namespace {

/// The mean load over the heaviest, when each task goes to the first free thread.
double balance(const Batches& batches, std::span<const Task> tasks, int threads) {
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> loads(
      {}, std::vector<int64_t>(threads));
  int64_t total = 0;
  int64_t heaviest = 0;
  for (const Task& task : tasks) {
    const int64_t work = task.rows.size() * batches.list[task.batch].tokens.size();
    const int64_t load = loads.top() + work;
    loads.pop();
    loads.push(load);
    total += work;
    heaviest = std::max(heaviest, load);
  }
  return static_cast<double>(total) / static_cast<double>(threads * heaviest);
}

TEST(Tasks, OneTokenOfQwen3FeedsAllOf128Threads) {
  Scratch scratch;
  Scratch::Frame frame(scratch);
  Batches batches(frame, 16, 1000);
  for (int64_t expert = 0; expert < 8; ++expert) batches.add(expert, {expert, expert + 1});
  const auto hidden = cut_tasks(frame, batches, 768, 2 * 2048, 128);
  const auto down = cut_tasks(frame, batches, 2048, 768, 128);
  EXPECT_EQ(hidden.size(), 192U);
  EXPECT_GE(down.size(), 500U);
  EXPECT_GE(balance(batches, hidden, 128), 0.75);
  EXPECT_EQ(balance(batches, down, 128), 1.0);
}

TEST(Tasks, SkewedRoutingSpreadsEvenlyAndCoversEveryRowOnce) {
  Scratch scratch;
  Scratch::Frame frame(scratch);
  Batches batches(frame, 16, 1000);
  for (int64_t expert = 0; expert < 15; ++expert) batches.add(expert, {expert, expert + 1});
  batches.add(15, {15, 1000});
  for (const int threads : {2, 16, 128}) {
    const auto tasks = cut_tasks(frame, batches, 8192, 4096, threads);
    EXPECT_GT(balance(batches, tasks, threads), 0.9) << threads << " threads";
    std::vector<int64_t> covered(batches.list.size());
    for (const Task& task : tasks) {
      ASSERT_EQ(task.rows.begin, covered[task.batch]);
      covered[task.batch] = task.rows.end;
    }
    EXPECT_EQ(covered, std::vector<int64_t>(batches.list.size(), 8192));
  }
}

}  // namespace
}  // namespace moemesh::cpu
