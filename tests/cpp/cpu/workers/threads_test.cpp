#include <gtest/gtest.h>

#include <filesystem>
#include <latch>
#include <stdexcept>
#include <thread>

#include "cpu/random_tensors.h"
#include "moemesh/moemesh.h"
#include "workers/region.h"

namespace moemesh::workers {
namespace {

class Threads : public ::testing::Test {
 protected:
  ContextScope scope_{Context({.threads = 3})};
};

/// Enough for many gate-and-up tasks, each of which some down tasks wait for.
Tensor busy_experts() {
  std::mt19937 random(1);
  const Tensor w = test::random_floats({2, 256, 256}, random);
  const Tensor x = test::random_floats({24, 256}, random);
  const auto [ids, weights] = moe_routing_topk(x, w.select(1, 0), 2);
  return moe_experts(x, ids, weights, w, w, w);
}

/// Returns only once `count` threads are in its tasks at the same time.
void meet(std::latch& all, int count) {
  run_tasks(count, [&](int64_t, Worker&) { all.arrive_and_wait(); });
}

int64_t threads_in_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST_F(Threads, ConcurrentAndNestedCallersEachGetEveryTaskOnce) {
  const auto call = [shared = Context::current()] {
    const ContextScope scope(shared);
    for (int round = 0; round < 50; ++round) {
      std::vector<int> runs(40);
      run_tasks(10, [&](int64_t outer, Worker&) {
        run_tasks(4, [&](int64_t inner, Worker&) { ++runs[outer * 4 + inner]; });
      });
      EXPECT_EQ(runs, std::vector<int>(40, 1));
    }
  };
  std::thread other(call);
  call();
  other.join();
}

TEST_F(Threads, AnExceptionReachesTheCallerAndLeavesThePoolUsable) {
  EXPECT_THROW(run_tasks(100, [](int64_t, Worker&) { throw std::length_error("task"); }),
               std::length_error);
  std::atomic<int64_t> sum{0};
  run_tasks(100, [&](int64_t task, Worker&) { sum += task; });
  EXPECT_EQ(sum, 4950);
}

TEST_F(Threads, TwoContextsRunAtTheSameTime) {
  std::latch all(5);
  std::thread other([&] {
    const ContextScope scope(Context({.threads = 2}));
    meet(all, 2);
  });
  meet(all, 3);
  other.join();
  EXPECT_TRUE(all.try_wait());
}

TEST_F(Threads, SleepingWorkersAllWakeAndSurplusOnesEnd) {
  const auto meet_on = [](int count) {
    std::latch all(count);
    meet(all, count);
  };
  meet_on(3);
  const int64_t before = threads_in_process();
  const auto settles_at = [](int64_t count) {
    // A joined thread stays listed for a moment.
    for (int turn = 0; turn < 5000 && threads_in_process() > count; ++turn) usleep(1000);
    return threads_in_process() <= count;
  };
  {
    const ContextScope scope(Context({.threads = 20}));
    meet_on(20);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    meet_on(20);
    scope.context().set_threads(2);
    meet_on(2);
    EXPECT_TRUE(settles_at(before + 1));
  }
  EXPECT_TRUE(settles_at(before));
}

TEST_F(Threads, AHostMayLendThemSideBySideInTurnOrNotAtAll) {
  const Tensor expected = busy_experts();
  enum Manner { kSideBySide, kInTurn, kInTurnElsewhere, kTooMany, kNone };
  for (const Manner manner : {kSideBySide, kInTurn, kInTurnElsewhere, kTooMany, kNone}) {
    int jobs = 0;
    const auto executor = [&](int workers, void (*work)(void*), void* job) {
      EXPECT_TRUE(workers > 1 && workers <= 4);
      ++jobs;
      std::vector<std::jthread> lent;
      for (int index = 0; manner != kNone && index < (manner == kTooMany ? 9 : workers); ++index) {
        if (manner == kInTurn) work(job);
        if (manner != kInTurn) lent.emplace_back(work, job);
        if (manner == kInTurnElsewhere) lent.clear();
      }
    };
    const ContextScope scope(Context({.threads = 4, .executor = executor}));
    EXPECT_TRUE(test::same_bits(busy_experts(), expected)) << manner;
    EXPECT_GT(jobs, 0);
  }
}

TEST_F(Threads, AnInterruptAtAnyCheckStopsTheCallAndHarmsNoLaterOne) {
  const Tensor expected = busy_experts();
  const auto count_stops = [&](int threads) {
    const ContextScope scope(Context({.threads = threads}));
    for (int stops = 0;; ++stops) {
      int checks = 0;
      const InterruptScope interrupts([&, caller = std::this_thread::get_id()] {
        EXPECT_EQ(std::this_thread::get_id(), caller);
        if (checks++ == stops) throw Interrupted("stop");
      });
      try {
        EXPECT_TRUE(test::same_bits(busy_experts(), expected));
        return stops;
      } catch (const Interrupted&) {
      }
    }
  };
  EXPECT_GT(count_stops(1), 3);
  count_stops(4);  // The other threads may leave the caller any number of tasks.
}

TEST_F(Threads, ACheckMayItselfCall) {
  const Tensor expected = busy_experts();
  const InterruptScope interrupts([&] {
    const InterruptScope none({});
    EXPECT_TRUE(test::same_bits(busy_experts(), expected));
  });
  std::atomic<int> runs{0};
  run_tasks(3, [&](int64_t, Worker&) { ++runs; });
  EXPECT_EQ(runs, 3);
}

TEST_F(Threads, ACallerThatWaitsForItsTurnHearsInterrupts) {
  std::latch holding(1);
  std::latch heard(1);
  std::thread holder([&, shared = Context::current()] {
    const ContextScope scope(shared);
    run_tasks(2, [&](int64_t task, Worker&) { task == 0 ? holding.count_down() : heard.wait(); });
  });
  holding.wait();
  const InterruptScope interrupts([] { throw Interrupted("stop"); });
  EXPECT_THROW(run_tasks(2, [](int64_t, Worker&) {}), Interrupted);
  heard.count_down();
  holder.join();
}

}  // namespace
}  // namespace moemesh::workers
