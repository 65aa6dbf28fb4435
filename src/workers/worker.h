#pragma once

#include <atomic>
#include <functional>

#include "workers/scratch.h"

namespace moemesh::workers {

/// What a task is given of the thread that runs it.
class Worker {
 public:
  /// Ends a task whose run has failed elsewhere.
  struct Stopped {};

  /// `check` is null but on the calling thread, and `has_failed` where there is no other worker.
  Worker(int number, Scratch& scratch, const std::function<void()>* check,
         const std::atomic<bool>* has_failed)
      : number_(number), scratch_(scratch), check_(check), has_failed_(has_failed) {}

  /// Below the threads of the plan. No two workers have one number at once.
  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] Scratch& scratch() const { return scratch_; }

  /// Throws if the run has failed or is interrupted. A long task calls it now and then.
  void poll() const {
    if (check_ != nullptr) (*check_)();
    if (has_failed_ != nullptr && has_failed_->load(std::memory_order_relaxed)) throw Stopped();
  }

  /// Waits for earlier tasks of the same stage to count this down. They have all started.
  void wait_until_zero(const std::atomic<int>& unfinished) const;

 private:
  int number_;
  Scratch& scratch_;
  const std::function<void()>* check_;
  const std::atomic<bool>* has_failed_;
};

}  // namespace moemesh::workers
