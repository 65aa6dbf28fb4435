#include "workers/region.h"

#include <gtest/gtest.h>

#include <latch>
#include <random>
#include <thread>

#include "core/topology.h"
#include "moemesh/context.h"

namespace moemesh::workers {
namespace {

void run_on(Region& region, int threads) {
  const ContextScope scope(Context({.threads = threads}));
  Crew crew;
  region.run(crew, current_settings());
}

TEST(RegionThreads, AStageWaitsOnlyForThoseThatItNeeds) {
  std::latch last_has_run(1);
  Region region;
  region.add({{2}, [&](int64_t task, Worker&) { task == 0 ? last_has_run.wait() : void(); }}, {});
  const int beside = region.add({{2}, [](int64_t, Worker&) {}}, {});
  region.add({{1}, [&](int64_t, Worker&) { last_has_run.count_down(); }}, {beside});
  run_on(region, 2);
  EXPECT_TRUE(last_has_run.try_wait());
}

TEST(RegionThreads, AWaitingWorkerAsksForTheWeightsOfALaterTaskAndThenRunsIt) {
  if (topology().cores.size() < 2) GTEST_SKIP() << "a worker without a core takes nothing early";
  std::latch has_asked(1);
  std::thread::id asker;
  std::thread::id runner;
  Region region;
  const int first = region.add({{1, true}, [&](int64_t, Worker&) { has_asked.wait(); }}, {});
  const auto run = [&](int64_t task, Worker&) {
    if (task == 0) runner = std::this_thread::get_id();
  };
  const auto weights_of = [&](int64_t task) {
    if (task == 0) {
      asker = std::this_thread::get_id();
      has_asked.count_down();
    }
    return std::span<const std::byte>();
  };
  region.add({.tasks = {2}, .run = run, .weights_of = weights_of}, {first});
  run_on(region, 2);
  EXPECT_EQ(asker, runner);
}

TEST(RegionThreads, RandomStagesRunEachTaskOnceAfterTheirNeedsOnDistinctWorkers) {
  constexpr int kStages = 40;
  std::mt19937 random(5);
  for (const int threads : {1, 2, 5, 64}) {
    std::vector<std::vector<int>> runs(kStages);
    std::vector<std::atomic<bool>> is_busy(threads);
    Region region;
    for (int stage = 0; stage < kStages; ++stage) {
      runs[stage].resize(random() % 9);
      std::vector<int> needs;
      for (int earlier = 0; earlier < stage; ++earlier) {
        if (random() % 8 == 0) needs.push_back(earlier);
      }
      const auto run = [&, stage, needs](int64_t task, Worker& worker) {
        EXPECT_FALSE(is_busy.at(worker.number()).exchange(true));
        const int round = ++runs[stage].at(task);
        for (const int need : needs) EXPECT_EQ(runs[need], std::vector(runs[need].size(), round));
        is_busy[worker.number()] = false;
      };
      // No worker belongs to slices 1 and 2, so others must take them over.
      const int slice = static_cast<int>(random() % 4) - 1;
      Stage added{
          {8, random() % 3 == 0, [&, stage] { return std::ssize(runs[stage]); }}, run, {}, slice};
      if (!runs[stage].empty() && random() % 2 == 0) {
        added.tasks = {std::ssize(runs[stage]), added.tasks.are_brief};
        added.weights_of = [&](int64_t) { return std::as_bytes(std::span(is_busy)); };
      }
      region.add(std::move(added), needs);
    }
    for (int round = 0; round < 3; ++round) run_on(region, threads);
    for (const std::vector<int>& tasks : runs) EXPECT_EQ(tasks, std::vector(tasks.size(), 3));
  }
}

}  // namespace
}  // namespace moemesh::workers
