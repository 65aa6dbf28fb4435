#pragma once

#include <atomic>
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
  ~Team();

  [[nodiscard]] int size() const { return settings_.threads; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// For the thread that was given this team. Its tasks may read and write what it takes.
  [[nodiscard]] Scratch& scratch() const { return scratch_; }

  /// Runs body(task, its team) for every task in [0, count). Tasks start in order, and a thread
  /// ends one before it starts another. So a task may wait for an earlier one, however few threads
  /// come. The first exception stops the rest and is rethrown here.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run(count, &body, [](const void* erased, int64_t task, Team& alone) {
      (*static_cast<const Body*>(erased))(task, alone);
    });
  }

 private:
  using Function = void (*)(const void* body, int64_t task, Team& alone);
  struct Memory;
  class Job;

  Team(const Settings& settings, Scratch& scratch);
  void run(int64_t count, const void* body, Function function);

  Settings settings_;
  std::optional<Lease<Memory>> memory_;  // none in a task's team
  Scratch& scratch_;
};

/// Cuts `count` items that each touch `values` values into ranges worth waking a thread for, and
/// short enough for an interrupt to be heard between them.
class Chunks {
 public:
  Chunks(int64_t count, int64_t values, int threads);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t begin(int64_t index) const { return index * count_ / size_; }

 private:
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
