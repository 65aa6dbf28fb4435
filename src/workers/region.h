// Stages of numbered tasks, and the one way in which threads run them.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "core/context.h"
#include "workers/crew.h"
#include "workers/worker.h"

namespace moemesh::workers {

/// How many tasks a stage has.
struct Tasks {
  int64_t most = 1;
  /// All of them take less time than handing them over would.
  bool are_brief = false;
  /// For a number that depends on the data. It is asked once the stages before have ended.
  std::function<int64_t()> count = {};
};

struct Stage {
  Tasks tasks;
  /// Tasks are taken in order, and a worker ends one before it starts another.
  std::function<void(int64_t task, Worker& worker)> run;
  std::string_view op = {};  ///< A literal, for errors.
  /// The slice whose workers run it, unless it has none. Negative for any worker.
  int slice = -1;
  /// The weights that a task will read, whatever earlier stages give. A worker with nothing to do
  /// takes such a task early, and prefetches them. Only for a fixed number of tasks that never
  /// wait.
  std::function<std::span<const std::byte>(int64_t task)> weights_of = {};
};

/// Stages that run in one visit of the threads. Each starts when the stages that it needs have
/// ended. Nothing waits for a worker to come, so a run ends however few come, side by side or in
/// turn. One thread at a time may run it.
class Region {
 public:
  /// `needs` are the numbers that earlier calls returned.
  int add(Stage stage, const std::vector<int>& needs);
  [[nodiscard]] int size() const { return static_cast<int>(stages_.size()); }

  /// The first exception stops all workers, and is thrown here with the name of its stage's op.
  void run(Crew& crew, const Settings& settings);

 private:
  class SharedRun;
  struct Links {
    int needs = 0;
    std::vector<int> needed_by;
  };
  struct alignas(64) Progress {
    std::atomic<int64_t> next_task;
    std::atomic<int64_t> unfinished_tasks;
    std::atomic<int> unmet_needs;
    int64_t tasks;
    int next_kept;  // in the list of the worker that runs it alone
  };

  /// The shared stages of one slice, in the order of becoming ready.
  struct Lane {
    int stages = 0;
    std::vector<std::atomic<int>> ready;
    alignas(64) std::atomic<int> listed{0};
    alignas(64) std::atomic<int> workers{0};
  };

  void run_alone(Crew& crew) const;

  std::vector<Stage> stages_;
  std::vector<Links> links_;
  std::vector<int> fetchable_;  // the shared stages that know their weights
  int64_t width_ = 1;           // the most tasks that a stage shares out
  std::vector<Progress> progress_;
  std::deque<Lane> lanes_ = std::deque<Lane>(1);  // for any worker, and then for each slice
};

/// Runs one stage now, for work on weights that is no part of a program.
void run_tasks(int64_t count, std::function<void(int64_t task, Worker& worker)> run);

}  // namespace moemesh::workers
