#include "cpu/runtime/team.h"

#include <algorithm>
#include <cfenv>
#include <exception>
#include <thread>
#include <vector>

#include "cpu/runtime/thread_pool.h"

namespace moemesh::cpu {

/// A lane is the scratch of whichever thread holds it.
struct Team::Memory : Resource {
  struct alignas(64) Lane {
    std::atomic<bool> held{false};
    Scratch scratch;
  };

  Memory& resized(int threads) {
    if (std::ssize(lanes) == threads) return *this;
    std::vector<Lane> fresh(threads);
    last_holders = std::vector<std::atomic<std::thread::id>>(threads);
    for (size_t index = 0; index < std::min(fresh.size(), lanes.size()); ++index) {
      fresh[index].scratch = std::move(lanes[index].scratch);
    }
    lanes = std::move(fresh);
    is_uneven = true;
    return *this;
  }

  /// Lane 0 also serves the caller's unshared tasks. A thread's last lane is still in its cache, so
  /// it tries that one first.
  Lane* claim() {
    const std::thread::id self = std::this_thread::get_id();
    const size_t own =
        std::find(last_holders.begin(), last_holders.end(), self) - last_holders.begin();
    const size_t first = own < lanes.size() ? own : newcomers++;
    for (size_t step = 0; step < lanes.size(); ++step) {
      const size_t index = (first + step) % lanes.size();
      if (lanes[index].held.exchange(true, std::memory_order_acquire)) continue;
      if (index != own) last_holders[index] = self;
      return &lanes[index];
    }
    return nullptr;
  }

  void release(Lane& lane) {
    if (lane.scratch.has_grown()) is_uneven = true;
    lane.held.store(false, std::memory_order_release);
  }

  /// Any lane may get any task of the next call, which then must not allocate.
  void even_out() {
    if (!lanes[0].scratch.has_grown() && !is_uneven) return;
    for (Lane& lane : lanes) lane.scratch.trim();
    for (Lane& lane : lanes) lanes[0].scratch.grow_like(lane.scratch);
    for (Lane& lane : lanes) {
      lane.scratch.grow_like(lanes[0].scratch);
      lane.scratch.has_grown();
    }
    is_uneven = false;
  }

  Scratch shared;
  std::vector<Lane> lanes;
  std::vector<std::atomic<std::thread::id>> last_holders;
  std::atomic<size_t> newcomers{0};
  std::atomic<bool> is_uneven{false};
};

class Team::Job final : public SharedWork {
 public:
  Job(Team& team, int64_t count, const void* body, Function function)
      : settings_(team.settings_),
        memory_(team.memory()),
        check_(team.check_),
        count_(count),
        body_(body),
        function_(function) {}

  /// A caller that flushes subnormals must get the same bits from every thread.
  void share_float_mode() { std::fegetenv(&float_mode_.emplace()); }

  bool work(int64_t most_tasks) noexcept override {
    Memory::Lane* lane = next_ < count_ ? memory_.claim() : nullptr;
    if (lane == nullptr) return false;
    const bool is_caller = std::this_thread::get_id() == caller_;
    std::fenv_t own_mode;
    if (!is_caller && float_mode_) {
      std::fegetenv(&own_mode);
      std::fesetenv(&*float_mode_);
    }
    try {
      Team alone(settings_, lane->scratch);
      for (int64_t done = 0; done < most_tasks; ++done) {
        // Before a task is taken, since others may wait for one that has been.
        if (is_caller && check_ != nullptr) (*check_)();
        const int64_t task = next_++;
        if (task >= count_) break;
        function_(body_, task, alone);
      }
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    if (!is_caller && float_mode_) std::fesetenv(&own_mode);
    memory_.release(*lane);
    return next_ < count_;
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const Settings& settings_;
  Memory& memory_;
  const std::function<void()>* check_;
  int64_t count_;
  const void* body_;
  Function function_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::optional<std::fenv_t> float_mode_;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  alignas(64) std::atomic<int64_t> next_{0};
};

Team::Team()
    : settings_(current_settings()),
      memory_(std::in_place, settings_.workspace->kernels, std::in_place_type<Memory>),
      scratch_(memory().shared),
      own_lane_(memory().resized(size()).lanes[0].scratch),
      check_(interrupt_check()) {}

Team::Memory& Team::memory() const { return memory_->as<Memory>(); }

void Team::tidy() {
  scratch_.trim();
  try {
    memory().even_out();
  } catch (const std::bad_alloc&) {
    // A lane that lacks memory asks again when it needs it.
  }
}

void Team::share(int64_t count, const void* body, Function function) {
  Job job(*this, count, body, function);
  if (size() > 1) {
    job.share_float_mode();
    share_out(job, static_cast<int>(std::min<int64_t>(size(), count)), settings_);
  }
  job.work(SharedWork::kAll);
  job.rethrow();
}

}  // namespace moemesh::cpu
