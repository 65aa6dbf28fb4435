#include "moemesh/pending.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "core/check.h"
#include "core/tracing.h"

namespace moemesh {
namespace {

thread_local bool is_background_thread = false;

/// Runs tasks in order on a thread of its own. It is never destroyed, so that no exit waits for it.
class BackgroundQueue {
 public:
  /// A forked child has the parent's queue without its thread, and so starts a new one.
  static BackgroundQueue& of_this_process() {
    static std::atomic<BackgroundQueue*> current{nullptr};
    BackgroundQueue* queue = current;
    while (queue == nullptr || queue->process_ != getpid()) {
      auto fresh = std::make_unique<BackgroundQueue>();
      if (current.compare_exchange_strong(queue, fresh.get())) return *fresh.release();
    }
    return *queue;
  }

  void push(std::packaged_task<void()> task) {
    const std::lock_guard lock(mutex_);
    if (!started_) std::thread([this] { serve(); }).detach();
    started_ = true;
    tasks_.push_back(std::move(task));
    wake_.notify_one();
  }

 private:
  [[noreturn]] void serve() {
    is_background_thread = true;
    for (;;) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return !tasks_.empty(); });
      std::packaged_task<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::packaged_task<void()>> tasks_;
  bool started_ = false;
};

}  // namespace

/// The job owns the inputs and the result, so the background thread never releases either. Their
/// owners may need a lock that a waiting caller holds, such as Python's.
struct Pending::Job {
  std::function<Tensor()> work;
  tracing::Logs logs = tracing::thread_logs();
  pid_t process = getpid();
  Tensor result;
  std::exception_ptr error;
  std::shared_future<void> ended;

  void run() {
    try {
      tracing::thread_logs() = logs;
      result = work();
    } catch (...) {
      error = std::current_exception();
    }
    tracing::thread_logs().clear();
  }

  [[nodiscard]] bool wait_for(std::chrono::duration<double> timeout) const {
    const auto ends_within = [&](auto time) {
      return ended.wait_for(time) == std::future_status::ready;
    };
    if (ends_within(std::chrono::seconds(0))) return true;
    if (process != getpid()) fail<Error>("this call was submitted before a fork; submit it again");
    // A longer wait would overflow the clock's integers.
    constexpr std::chrono::duration<double> kLongestWait = std::chrono::years(10);
    return timeout.count() > 0 && ends_within(std::min(timeout, kLongestWait));
  }

  ~Job() {
    if (ended.valid() && process == getpid()) ended.wait();
  }
};

bool Pending::done() const { return wait_for({}); }

bool Pending::wait_for(std::chrono::duration<double> timeout) const {
  return job_->wait_for(timeout);
}

Tensor Pending::result() const {
  if (!done()) job_->ended.wait();
  if (job_->error) std::rethrow_exception(job_->error);
  return job_->result;
}

Pending submit(std::function<Tensor()> work) {
  if (is_background_thread)
    fail("submit: a submitted call cannot submit another, which would wait for it for ever");
  auto job = std::make_shared<Pending::Job>();
  job->work = std::move(work);
  std::packaged_task<void()> task([running = job.get()] { running->run(); });
  std::shared_future<void> ended = task.get_future();
  BackgroundQueue::of_this_process().push(std::move(task));
  job->ended = std::move(ended);
  return Pending(std::move(job));
}

}  // namespace moemesh
