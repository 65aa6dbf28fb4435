#include "moemesh/pending.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "core/check.h"
#include "core/context.h"
#include "core/recording.h"
#include "core/start_thread.h"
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

  void push(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (!started_) start_thread([this] { serve(); }).detach();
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
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  bool started_ = false;
};

}  // namespace

/// The job owns the inputs and the result, so the background thread never releases either. Their
/// owners may need a lock that a waiting caller holds, such as Python's.
struct Pending::Job {
  /// What the queue shares with a job. Whoever claims it, to run the job or to cancel it, ends it.
  struct Ticket {
    std::atomic<bool> claimed{false};
    std::atomic<bool> cancelled{false};
    std::promise<void> end;
  };

  std::function<Tensor()> work;
  Context context = Context::current();
  tracing::Logs logs = tracing::thread_logs();
  pid_t process = getpid();
  Tensor result;
  std::exception_ptr error;
  std::shared_ptr<Ticket> ticket = std::make_shared<Ticket>();
  std::shared_future<void> ended;

  void stop_if_cancelled() const {
    if (ticket->cancelled) throw Interrupted("the submitted call was cancelled");
  }

  void run() {
    try {
      stop_if_cancelled();
      const ContextScope scope(context);
      const InterruptScope interrupts([this] { stop_if_cancelled(); });
      tracing::thread_logs() = logs;
      result = work();
    } catch (...) {
      error = std::current_exception();
    }
    if (is_background_thread) tracing::thread_logs().clear();
  }

  /// The job may be gone as soon as the ticket has ended.
  static void run_unless_claimed(Job* job, Ticket& ticket) {
    if (ticket.claimed.exchange(true)) return;
    job->run();
    ticket.end.set_value();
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

void Pending::cancel() const {
  job_->ticket->cancelled = true;
  Job::run_unless_claimed(job_.get(), *job_->ticket);
}

Tensor Pending::result() const {
  while (!wait_for(std::chrono::milliseconds(50))) check_interrupt();
  if (job_->error) std::rethrow_exception(job_->error);
  return job_->result;
}

Pending submit(std::function<Tensor()> work) {
  if (Recording::current() != nullptr) fail("submit: a background call cannot be recorded");
  if (is_background_thread)
    fail("submit: a submitted call cannot submit another, which would wait for it for ever");
  auto job = std::make_shared<Pending::Job>();
  job->work = std::move(work);
  std::shared_future<void> ended = job->ticket->end.get_future();
  BackgroundQueue::of_this_process().push([waiting = job.get(), ticket = job->ticket] {
    Pending::Job::run_unless_claimed(waiting, *ticket);
  });
  job->ended = std::move(ended);
  return Pending(std::move(job));
}

}  // namespace moemesh
