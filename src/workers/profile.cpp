#include "workers/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <fstream>

#include "core/check.h"
#include "workers/region.h"

namespace moemesh::workers {
namespace {

const std::string& profile_path() {
  static const auto& path = *new std::string([] {  // Outlives calls made during exit.
    const char* variable = std::getenv("MOEMESH_PROFILE");
    return variable != nullptr ? variable : "";
  }());
  return path;
}

}  // namespace

bool Profile::is_wanted() { return !profile_path().empty(); }

int Profile::threads_to_plan_for(int threads) {
  const char* variable = is_wanted() ? std::getenv("MOEMESH_PROFILE_WORKERS") : nullptr;
  if (variable == nullptr) return threads;
  const int64_t workers = std::strtol(variable, nullptr, 10);
  if (workers < 1 || workers > kMostThreads)
    fail("MOEMESH_PROFILE_WORKERS must be in 1..{}; got '{}'", kMostThreads, variable);
  return static_cast<int>(workers);
}

int64_t Profile::now() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
}

void Profile::begin_stage(const Stage& stage, std::span<const int> needed_by) {
  const char* kind = stage.tasks.are_brief ? "brief" : stage.weights_of ? "fetched" : "shared";
  stages_ += fmt::format("\nstage\t{}\t{}\t{}\t", stage.op, kind, fmt::join(needed_by, " "));
}

void Profile::begin_task() { task_start_ = now(); }

void Profile::end_task() {
  const int64_t end = now();
  const int64_t reading_the_clock = now() - end;
  stages_ += fmt::format("{} ", std::max<int64_t>(end - task_start_ - reading_the_clock, 0));
}

void Profile::save() const {
  // The host's time runs from the end of one save to the start of the next run.
  thread_local int64_t last_end = start_;
  if (stages_.empty()) return;
  std::ofstream file(profile_path(), std::ios::app);
  file << "run\t" << start_ - last_end << stages_ << '\n';
  file.close();
  if (!file) fail("MOEMESH_PROFILE: cannot write {}", profile_path());
  last_end = now();
}

}  // namespace moemesh::workers
