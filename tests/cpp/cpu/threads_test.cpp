#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <queue>
#include <stdexcept>
#include <thread>

#include "cpu/tasks.h"
#include "cpu/thread_pool.h"
#include "moemesh/runtime.h"

namespace moemesh::cpu {
namespace {

class ThreadPool : public ::testing::Test {
 protected:
  void SetUp() override { set_num_threads(3); }
  void TearDown() override { set_num_threads(0); }
};

TEST_F(ThreadPool, ConcurrentAndNestedCallersEachGetEveryTaskOnce) {
  const auto call = [] {
    for (int round = 0; round < 50; ++round) {
      std::vector<int> runs(40);
      parallel_for(10, [&](int64_t outer) {
        parallel_for(4, [&](int64_t inner) { ++runs[outer * 4 + inner]; });
      });
      EXPECT_EQ(runs, std::vector<int>(40, 1));
    }
  };
  std::thread other(call);
  call();
  other.join();
}

TEST_F(ThreadPool, AnExceptionReachesTheCallerAndLeavesThePoolUsable) {
  EXPECT_THROW(parallel_for(100, [](int64_t) { throw std::length_error("task"); }),
               std::length_error);
  std::atomic<int64_t> sum{0};
  parallel_for(100, [&](int64_t task) { sum += task; });
  EXPECT_EQ(sum, 4950);
}

/// The mean load over the heaviest, when each task goes to the first free thread.
double balance(const std::vector<Batch>& batches, const std::vector<Task>& tasks, int threads) {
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
  for (int64_t expert = 0; expert < 8; ++expert) add_batches(expert, {expert, expert + 1}, batches);
  const auto hidden = cut_tasks(batches, 768, 2 * 2048, 128);
  const auto down = cut_tasks(batches, 2048, 768, 128);
  EXPECT_EQ(hidden.size(), 192U);
  EXPECT_GE(down.size(), 500U);
  EXPECT_GE(balance(batches, hidden, 128), 0.75);
  EXPECT_EQ(balance(batches, down, 128), 1.0);
}

TEST(Tasks, SkewedRoutingSpreadsEvenlyAndCoversEveryRowOnce) {
  std::vector<Batch> batches;
  for (int64_t expert = 0; expert < 15; ++expert)
    add_batches(expert, {expert, expert + 1}, batches);
  add_batches(15, {15, 1000}, batches);
  for (const int threads : {2, 16, 128}) {
    const auto tasks = cut_tasks(batches, 8192, 4096, threads);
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
