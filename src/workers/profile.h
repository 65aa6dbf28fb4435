#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace moemesh::workers {

struct Stage;

/// With MOEMESH_PROFILE=FILE, one thread runs the tasks that were planned for all, and each run
/// adds their times to that file. bench/token_profile.py plays them on any number of workers.
class Profile {
 public:
  static bool is_wanted();
  /// MOEMESH_PROFILE_WORKERS, while there is a profile.
  static int threads_to_plan_for(int threads);

  void begin_stage(const Stage& stage, std::span<const int> needed_by);
  /// Times a task by the thread's own clock, which stops while idle workers have the core.
  void begin_task();
  void end_task();
  void save() const;

 private:
  static int64_t now();

  std::string stages_;
  int64_t start_ = now();
  int64_t task_start_ = 0;
};

}  // namespace moemesh::workers
