#include "workers/thread_pool.h"

#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/start_thread.h"
#include "moemesh/runtime.h"

namespace moemesh::workers {
namespace {

// Long enough to bridge the gaps within a layer and between layers; waking takes tens of
// microseconds, a tenth of a small decode step.
constexpr std::chrono::microseconds kSpinBeforeSleep{300};
constexpr std::chrono::milliseconds kWaitForTurn{50};

/// The caller works too and never waits for a worker to wake, so a job needs none to finish.
class Pool {
 public:
  ~Pool() { retire_all_but(0); }

  void run(SharedWork& job, int helpers, int most_helpers) {
    // A signal handler has called from inside this thread's own job.
    if (turn_holder_ == std::this_thread::get_id()) return;
    // Callers take turns: side by side they would only put more threads on the same cores. One that
    // waits long takes a task alone, so that it hears interrupts and no wait is for ever.
    std::unique_lock turn(turn_, std::try_to_lock);
    while (!turn && !turn.try_lock_until(std::chrono::system_clock::now() + kWaitForTurn)) {
      if (!job.work(1)) return;
    }
    turn_holder_ = std::this_thread::get_id();
    retire_all_but(most_helpers);
    hire(helpers);
    helpers_ = std::min(helpers, hired_);
    job_ = &job;
    ++generation_;
    wake_from(0);
    job.work(SharedWork::kAll);
    job_ = nullptr;
    for (unsigned round = 0; visitors_ != 0; ++round) relax(round);
    turn_holder_ = std::thread::id();
  }

 private:
  struct Worker {
    std::thread thread;
    std::mutex mutex;
    std::condition_variable wake;
    std::atomic<bool> asleep{false};
    std::atomic<bool> retired{false};

    void notify() {
      { const std::lock_guard in_step(mutex); }
      wake.notify_one();
    }
  };

  void hire(int count) {
    try {
      for (; hired_ < count; ++hired_) {
        if (!workers_.at(hired_)) workers_[hired_] = std::make_unique<Worker>();
        workers_[hired_]->retired = false;
        workers_[hired_]->thread =
            start_thread([this, index = hired_, seen = generation_.load()] { serve(index, seen); });
      }
    } catch (const std::exception&) {
      // At the limit on threads or memory, the job runs on those that there are.
    }
  }

  void retire_all_but(int count) {
    for (int index = count; index < hired_; ++index) {
      workers_[index]->retired = true;
      workers_[index]->notify();
    }
    for (; hired_ > count; --hired_) workers_[hired_ - 1]->thread.join();
  }

  /// Each thread wakes two more, so none pays for all, and those that the job cannot use sleep on.
  void wake_from(int first) {
    for (int index = first; index < std::min<int>(first + 2, helpers_); ++index) {
      if (workers_[index]->asleep) workers_[index]->notify();
    }
  }

  void serve(int index, uint64_t seen) {
    Worker& self = *workers_[index];
    const auto is_called = [&] {
      return self.retired || (generation_ != seen && index < helpers_);
    };
    while (!self.retired) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
      for (unsigned round = 0; !is_called() && std::chrono::steady_clock::now() < deadline;
           ++round) {
        relax(round);
      }
      if (!is_called()) {
        std::unique_lock lock(self.mutex);
        self.asleep = true;
        self.wake.wait(lock, is_called);
        self.asleep = false;
      }
      seen = generation_;
      ++visitors_;
      if (SharedWork* job = job_; job != nullptr && index < helpers_) {
        wake_from(2 * index + 2);
        job->work(SharedWork::kAll);
      }
      --visitors_;
    }
  }

  std::timed_mutex turn_;
  std::atomic<std::thread::id> turn_holder_;
  std::array<std::unique_ptr<Worker>, kMostThreads> workers_;
  int hired_ = 0;
  alignas(64) std::atomic<uint64_t> generation_{0};
  std::atomic<int> helpers_{0};
  std::atomic<SharedWork*> job_{nullptr};
  alignas(64) std::atomic<int> visitors_{0};  // workers that may hold job_
};

/// GOMP_parallel, which the GNU, LLVM and Intel OpenMP runtimes all export.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

std::atomic<OpenMpParallel> openmp_parallel{nullptr};
std::atomic<int> forks{0};

// OpenMP runtimes do not survive a fork.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  openmp_parallel = nullptr;
  ++forks;
});

/// A child has none of the parent's threads and may have inherited held locks, so it abandons the
/// parent's pool.
struct PoolOfProcess : Resource {
  ~PoolOfProcess() override {
    if (fork != forks) static_cast<void>(pool.release());
  }
  int fork = forks;
  std::unique_ptr<Pool> pool = std::make_unique<Pool>();
};

Pool& pool_in(ResourceSlot& slot) {
  Resource* held = slot.held;
  while (held == nullptr || static_cast<PoolOfProcess*>(held)->fork != forks) {
    auto fresh = std::make_unique<PoolOfProcess>();
    if (slot.held.compare_exchange_strong(held, fresh.get())) held = fresh.release();
  }
  return *static_cast<PoolOfProcess*>(held)->pool;
}

}  // namespace

void relax(unsigned round) {
  if (round % 64 == 63) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

void share_out(SharedWork& job, int workers, const Settings& settings) {
  const auto work = [](void* shared) { static_cast<SharedWork*>(shared)->work(SharedWork::kAll); };
  if (settings.executor != nullptr) return (*settings.executor)(workers, work, &job);
  // The whole team joins, because resizing it costs more than an idle thread.
  if (const OpenMpParallel team = openmp_parallel) return team(work, &job, settings.threads, 0);
  pool_in(*settings.thread_pool).run(job, workers - 1, settings.threads - 1);
}

}  // namespace moemesh::workers

namespace moemesh {

bool use_openmp_threads(bool enabled) {
  void* entry = enabled && workers::forks == 0 ? dlsym(RTLD_DEFAULT, "GOMP_parallel") : nullptr;
  workers::openmp_parallel = reinterpret_cast<workers::OpenMpParallel>(entry);
  return entry != nullptr;
}

}  // namespace moemesh
