#include "cpu/thread_pool.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "moemesh/runtime.h"

namespace moemesh::cpu {
namespace {

// Long enough to bridge the gaps within a layer and between layers; waking takes tens of
// microseconds, a tenth of a small decode step.
constexpr std::chrono::microseconds kSpinBeforeSleep{300};

thread_local bool inside_task = false;

/// One round of a busy wait. Yielding now and then lets an oversubscribed machine make progress.
void relax(int round) {
  if (round % 64 == 63) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

class Job {
 public:
  Job(int64_t count, TaskFunction function, const void* context, int helpers)
      : count_(count), function_(function), context_(context), helpers_(helpers) {
    std::fegetenv(&float_mode_);
  }

  [[nodiscard]] int helpers() const { return helpers_; }

  void work() noexcept {
    // A caller that flushes subnormals must get the same bits from every thread.
    std::fenv_t own_mode;
    std::fegetenv(&own_mode);
    std::fesetenv(&float_mode_);
    inside_task = true;
    try {
      for (int64_t task = next_++; task < count_; task = next_++) function_(context_, task);
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    inside_task = false;
    std::fesetenv(&own_mode);
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  int64_t count_;
  TaskFunction function_;
  const void* context_;
  int helpers_;
  std::fenv_t float_mode_{};
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  alignas(64) std::atomic<int64_t> next_{0};
};

/// The caller works too and never waits for a worker to wake, so a job needs none to finish.
class Pool {
 public:
  void run(Job& job) {
    // Callers take turns: running side by side would only put more threads on the same cores.
    const std::lock_guard turn(turn_);
    hire(job.helpers());
    job_ = &job;
    ++generation_;
    if (sleepers_ > 0) {
      { const std::lock_guard in_step(sleep_mutex_); }
      wake_.notify_all();
    }
    job.work();
    job_ = nullptr;
    wait_until_zero(visitors_);
  }

 private:
  void hire(int count) {
    if (workers_ >= count) return;
    // Workers inherit this mask, which leaves the host's signals to the host's threads.
    sigset_t asynchronous;
    sigset_t before;
    sigfillset(&asynchronous);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&asynchronous, fault);
    pthread_sigmask(SIG_SETMASK, &asynchronous, &before);
    try {
      for (; workers_ < count; ++workers_) {
        std::thread(&Pool::serve, this, workers_, generation_.load()).detach();
      }
    } catch (const std::exception&) {
      // At the limit on threads or memory, the job runs on those that there are.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void serve(int index, uint64_t seen) {
    for (;;) {
      await_job(seen, index + 1 < num_threads());
      seen = generation_;
      ++visitors_;
      if (Job* job = job_; job != nullptr && index < job->helpers()) job->work();
      --visitors_;
    }
  }

  void await_job(uint64_t seen, bool spin_first) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
    for (int round = 0; spin_first && std::chrono::steady_clock::now() < deadline; ++round) {
      if (generation_ != seen) return;
      relax(round);
    }
    std::unique_lock lock(sleep_mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return generation_ != seen; });
    --sleepers_;
  }

  std::mutex turn_;
  int workers_ = 0;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  std::atomic<uint64_t> generation_{0};
  std::atomic<Job*> job_{nullptr};
  alignas(64) std::atomic<int> visitors_{0};  // workers that may hold job_
};

/// GOMP_parallel, which the GNU, LLVM and Intel OpenMP runtimes all export.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

std::atomic<OpenMpParallel> openmp_parallel{nullptr};
std::atomic<Pool*> current_pool{nullptr};
std::atomic<bool> forked{false};

// A child has none of the parent's threads and may have inherited held locks, so it abandons the
// pool. OpenMP runtimes do not survive a fork at all.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  current_pool = nullptr;
  openmp_parallel = nullptr;
  forked = true;
});

/// Never destroyed: its workers sleep through the process's exit.
Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void wait_until_zero(const std::atomic<int>& counter) {
  for (int round = 0; counter != 0; round = (round + 1) % 64) relax(round);
}

void run_tasks(int64_t count, TaskFunction function, const void* context) {
  const int threads = num_threads();
  if (count <= 1 || threads == 1 || inside_task) {
    for (int64_t task = 0; task < count; ++task) function(context, task);
    return;
  }
  Job job(count, function, context, static_cast<int>(std::min<int64_t>(threads, count)) - 1);
  if (const OpenMpParallel parallel = openmp_parallel) {
    // The whole team joins, because resizing it costs more than an idle thread.
    parallel([](void* shared) { static_cast<Job*>(shared)->work(); }, &job, threads, 0);
  } else {
    pool().run(job);
  }
  job.rethrow();
}

}  // namespace moemesh::cpu

namespace moemesh {

bool use_openmp_threads(bool enabled) {
  void* entry = enabled && !cpu::forked ? dlsym(RTLD_DEFAULT, "GOMP_parallel") : nullptr;
  cpu::openmp_parallel = reinterpret_cast<cpu::OpenMpParallel>(entry);
  return entry != nullptr;
}

}  // namespace moemesh
