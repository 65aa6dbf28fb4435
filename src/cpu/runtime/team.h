#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/context.h"
#include "core/scratch.h"

namespace moemesh::cpu {

/// The threads, settings and scratch memory of one call. Each of its tasks gets a team of one.
class Team {
 public:
  /// For a call in this thread's context.
  Team();
  ~Team() {
    if (memory_) tidy();
  }

  [[nodiscard]] int size() const { return settings_.threads; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// For the thread that was given this team. Its tasks may read and write what it takes.
  [[nodiscard]] Scratch& scratch() const { return scratch_; }

  /// Runs body(task, its team) for every task in [0, count). Tasks start in order, and a thread
  /// ends one before it starts another. So a task may wait for an earlier one, however few threads
  /// come. The first exception stops the rest and is rethrown here. A job that `is_brief` takes
  /// less time than handing it over would, and stays on the caller's thread.
  template <class Body>
  void for_each(int64_t count, const Body& body, bool is_brief = false) {
    if (count > 1 && !is_brief && memory_) {
      return share(count, &body, [](const void* erased, int64_t task, Team& alone) {
        (*static_cast<const Body*>(erased))(task, alone);
      });
    }
    if (check_ != nullptr) (*check_)();
    Team alone(settings_, own_lane_);
    for (int64_t task = 0; task < count; ++task) body(task, alone);
  }

 private:
  using Function = void (*)(const void* body, int64_t task, Team& alone);
  struct Memory;
  class Job;

  Team(const Settings& settings, Scratch& scratch)
      : settings_(settings), scratch_(scratch), own_lane_(scratch) {
    settings_.threads = 1;
  }
  void share(int64_t count, const void* body, Function function);
  void tidy();
  [[nodiscard]] Memory& memory() const;

  Settings settings_;
  std::optional<Lease> memory_;  // none in a task's team
  Scratch& scratch_;
  Scratch& own_lane_;  // for the tasks that are not shared
  const std::function<void()>* check_ = nullptr;
};

/// Cuts `count` items that each touch `values` values into ranges worth waking a thread for, and
/// short enough for an interrupt to be heard between them.
class Chunks {
 public:
  Chunks(int64_t count, int64_t values, int threads)
      : count_(count),
        size_(std::min({count, std::max(4 * int64_t{threads}, count * values / kMostValues),
                        1 + count * values / kLeastValues})) {}

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t begin(int64_t index) const {
    return size_ == 1 ? index * count_ : index * count_ / size_;
  }

 private:
  static constexpr int64_t kLeastValues = 16 << 10;
  static constexpr int64_t kMostValues = 16 << 20;

  int64_t count_;
  int64_t size_;
};

/// A range of rows, columns or other items.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// Runs body(range, its team) over Chunks of `count` items.
template <class Body>
void for_chunks(Team& team, int64_t count, int64_t values, const Body& body) {
  const Chunks chunks(count, values, team.size());
  team.for_each(chunks.size(), [&](int64_t chunk, Team& alone) {
    body(Range{chunks.begin(chunk), chunks.begin(chunk + 1)}, alone);
  });
}

}  // namespace moemesh::cpu
