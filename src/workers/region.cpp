#include "workers/region.h"

#include <algorithm>
#include <cfenv>
#include <exception>
#include <optional>
#include <thread>

#include "core/check.h"
#include "core/topology.h"
#include "workers/early_task.h"
#include "workers/profile.h"
#include "workers/seats.h"
#include "workers/thread_pool.h"

namespace moemesh::workers {
namespace {

constexpr int kNoStage = -1;
// Asking for an interrupt takes about as long as a brief stage.
constexpr size_t kBriefStagesBetweenPolls = 32;

int64_t count_of(const Tasks& tasks) { return tasks.count ? tasks.count() : tasks.most; }

bool is_fetchable(const Stage& stage) { return stage.weights_of && !stage.tasks.are_brief; }

/// A caller that flushes subnormals must get the same bits from every thread.
class FloatMode {
 public:
  explicit FloatMode(const std::fenv_t* wanted) : is_changed_(wanted != nullptr) {
    if (!is_changed_) return;
    std::fegetenv(&own_);
    std::fesetenv(wanted);
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() {
    if (is_changed_) std::fesetenv(&own_);
  }

 private:
  bool is_changed_;
  std::fenv_t own_{};
};

}  // namespace

void Worker::wait_until_zero(const std::atomic<int>& unfinished) const {
  for (unsigned round = 0; unfinished.load(std::memory_order_acquire) != 0; ++round) {
    poll();
    relax(round);
  }
}

/// The worker that meets a stage's last need lists it as ready, or keeps it if it is not worth
/// sharing.
/// The workers of its slice go down that list, and take tasks until a stage has no more. While the
/// list has nothing for them, they keep the memory busy with the weights of a later stage.
class Region::SharedRun final : public SharedWork {
 public:
  SharedRun(Region& region, Crew& crew, int threads)
      : region_(region), crew_(crew), threads_(threads) {
    std::fegetenv(&float_mode_);
    int last_stages = 0;
    for (int stage = 0; stage < region.size(); ++stage) {
      const Links& links = region.links_[stage];
      region.progress_[stage].unmet_needs.store(links.needs, std::memory_order_relaxed);
      region.progress_[stage].next_task.store(0, std::memory_order_relaxed);
      last_stages += links.needed_by.empty() ? 1 : 0;
    }
    for (Lane& lane : region.lanes_) {
      for (std::atomic<int>& place : lane.ready) place.store(kNoStage, std::memory_order_relaxed);
      lane.listed.store(0, std::memory_order_relaxed);
    }
    unfinished_last_stages_.store(last_stages, std::memory_order_relaxed);
  }

  bool work(int64_t most_tasks) noexcept override {
    const bool is_caller = std::this_thread::get_id() == caller_;
    const int seat = is_over() ? -1 : crew_.take_seat(is_caller);
    if (seat < 0) return false;
    const FloatMode mode(is_caller ? nullptr : &float_mode_);
    Visit visit{Worker(seat, crew_.scratch(seat), is_caller ? check_ : nullptr, &has_failed_)};
    if (region_.lanes_.size() > 1) {
      const int slice = slice_of_seat(seat, threads_);
      run_on_slice(slice, /*stays=*/!is_caller);
      if (slice + 1 < std::ssize(region_.lanes_)) visit.lane = slice + 1;
    }
    // A worker would hold the task up if it left early, shared its core, or called the host.
    visit.takes_early = most_tasks == kAll && threads_ <= std::ssize(topology().cores) &&
                        (!is_caller || check_ == nullptr);
    if (visit.lane > 0) ++region_.lanes_[visit.lane].workers;
    try {
      take_tasks(visit, most_tasks);
    } catch (...) {
      if (!has_failed_.exchange(true)) {
        error_ = std::current_exception();
        failed_op_ = visit.op;
      }
    }
    if (visit.lane > 0) --region_.lanes_[visit.lane].workers;
    crew_.leave_seat(seat);
    return !is_over();
  }

  void rethrow() const try {
    if (error_) std::rethrow_exception(error_);
  } catch (const std::exception&) {
    rethrow_naming(failed_op_);
  }

 private:
  struct Visit {
    Worker worker;
    std::string_view op = {};
    int first_kept = kNoStage;
    int lane = 0;
    bool has_taken_over = false;
    SmallVector<int, 9> places = {};  // how far it has come in each lane
    bool takes_early = false;
    size_t next_fetchable = 0;
    EarlyTask early = {};
  };

  [[nodiscard]] bool is_over() const { return has_failed_ || unfinished_last_stages_ == 0; }

  void take_tasks(Visit& visit, int64_t most_tasks) {
    if (!has_started_.exchange(true)) {
      for (int stage = 0; stage < region_.size(); ++stage) {
        if (region_.links_[stage].needs == 0) start(visit, stage);
      }
    }
    for (size_t lane = 0; lane < region_.lanes_.size(); ++lane) visit.places.push_back(0);
    while (most_tasks > 0) {
      run_kept(visit);
      const int stage = wait_for_ready(visit);
      if (stage == kNoStage) return;
      Progress& progress = region_.progress_[stage];
      visit.op = region_.stages_[stage].op;
      int64_t done = 0;
      if (stage == visit.early.stage) {
        region_.stages_[stage].run(std::exchange(visit.early, {}).task, visit.worker);
        ++done;
      }
      for (; done < most_tasks; ++done) {
        // Before a task is taken, since others may wait for one that has been.
        visit.worker.poll();
        // Many can read the counter at once, but only one can add to it.
        if (progress.next_task.load(std::memory_order_relaxed) >= progress.tasks) break;
        const int64_t task = progress.next_task++;
        if (task >= progress.tasks) break;
        region_.stages_[stage].run(task, visit.worker);
      }
      if (most_tasks != kAll) most_tasks -= done;
      if (done > 0) visit.early.start_again();
      if (done > 0 && (progress.unfinished_tasks -= done) == 0) finish(visit, stage);
    }
    run_kept(visit);
  }

  /// From the first stage that has a task left. That stage will be in a list that it goes down.
  void take_early(Visit& visit) const {
    for (; visit.next_fetchable < region_.fetchable_.size(); ++visit.next_fetchable) {
      const int number = region_.fetchable_[visit.next_fetchable];
      const Stage& stage = region_.stages_[number];
      std::atomic<int64_t>& next_task = region_.progress_[number].next_task;
      if (stage.slice >= 0 && stage.slice + 1 != visit.lane) continue;
      if (next_task.load(std::memory_order_relaxed) >= stage.tasks.most) continue;
      if (const int64_t task = next_task++; task < stage.tasks.most) {
        visit.early = EarlyTask(number, task, stage.weights_of(task));
        return;
      }
    }
  }

  /// None once the run is over.
  [[nodiscard]] int wait_for_ready(Visit& visit) const {
    // A slice's own workers are usually a moment away, and its memory is slow for others.
    constexpr unsigned kRoundsBeforeTakingOver = 256;
    constexpr unsigned kRoundsKeepingCore = 16 << 10;
    const auto next_in = [&](int lane) {
      const Lane& list = region_.lanes_[lane];
      const int stage =
          visit.places[lane] < list.stages ? list.ready[visit.places[lane]].load() : kNoStage;
      if (stage != kNoStage) ++visit.places[lane];
      return stage;
    };
    const int lanes = static_cast<int>(region_.lanes_.size());
    for (unsigned round = 0; !is_over(); ++round) {
      if (const int stage = next_in(visit.lane); stage != kNoStage) return stage;
      const bool takes_over = visit.has_taken_over || round >= kRoundsBeforeTakingOver;
      for (int lane = 0; lane < (takes_over ? lanes : 1); ++lane) {
        const int stage =
            lane == visit.lane || region_.lanes_[lane].workers > 0 ? kNoStage : next_in(lane);
        if (stage == kNoStage) continue;
        visit.has_taken_over |= lane > 0;
        return stage;
      }
      visit.worker.poll();
      if (visit.takes_early && visit.early.stage < 0) take_early(visit);
      // A core that is yielded may be gone for milliseconds, and with it the early task.
      const bool keeps_core = visit.early.stage >= 0 && round < kRoundsKeepingCore;
      if (!visit.early.fetch_more()) relax(keeps_core ? 0 : round);
    }
    return kNoStage;
  }

  void start(Visit& visit, int stage) {
    const Tasks& tasks = region_.stages_[stage].tasks;
    Progress& progress = region_.progress_[stage];
    progress.tasks = count_of(tasks);
    const int lane = region_.stages_[stage].slice + 1;
    // Of several brief stages it keeps the first, and the others are for whoever is free.
    const bool is_kept = (tasks.are_brief || progress.tasks == 1) &&
                         !is_fetchable(region_.stages_[stage]) && visit.first_kept == kNoStage &&
                         (lane == 0 || lane == visit.lane);
    if (progress.tasks == 0 || is_kept) {
      progress.next_kept = std::exchange(visit.first_kept, stage);
      return;
    }
    progress.unfinished_tasks.store(progress.tasks, std::memory_order_relaxed);
    Lane& list = region_.lanes_[lane];
    list.ready[list.listed++].store(stage, std::memory_order_release);
  }

  void finish(Visit& visit, int stage) {
    const std::vector<int>& needed_by = region_.links_[stage].needed_by;
    if (needed_by.empty()) --unfinished_last_stages_;
    for (const int later : needed_by) {
      const bool needs_only_this = region_.links_[later].needs == 1;
      if (needs_only_this || --region_.progress_[later].unmet_needs == 0) start(visit, later);
    }
  }

  void run_kept(Visit& visit) {
    for (size_t done = 1; visit.first_kept != kNoStage; ++done) {
      const int stage = visit.first_kept;
      if (done % kBriefStagesBetweenPolls == 0 || !region_.stages_[stage].tasks.are_brief)
        visit.worker.poll();
      const Progress& progress = region_.progress_[stage];
      visit.first_kept = progress.next_kept;
      visit.op = region_.stages_[stage].op;
      for (int64_t task = 0; task < progress.tasks; ++task) {
        region_.stages_[stage].run(task, visit.worker);
      }
      finish(visit, stage);
    }
  }

  Region& region_;
  Crew& crew_;
  int threads_;
  const std::function<void()>* check_ = interrupt_check();
  std::thread::id caller_ = std::this_thread::get_id();
  std::fenv_t float_mode_{};
  std::exception_ptr error_;
  std::string_view failed_op_;
  std::atomic<bool> has_failed_{false};
  std::atomic<int> unfinished_last_stages_{0};
  alignas(64) std::atomic<bool> has_started_{false};
};

int Region::add(Stage stage, const std::vector<int>& needs) {
  if (!stage.tasks.are_brief) width_ = std::max(width_, stage.tasks.most);
  while (stage.slice + 1 >= std::ssize(lanes_)) lanes_.emplace_back();
  ++lanes_[stage.slice + 1].stages;
  // A seat's number says which slice it serves, so all must be taken.
  if (stage.slice > 0) width_ = kMostThreads;
  if (is_fetchable(stage)) fetchable_.push_back(size());
  for (const int earlier : needs) links_[earlier].needed_by.push_back(size());
  links_.push_back({static_cast<int>(needs.size()), {}});
  stages_.push_back(std::move(stage));
  return size() - 1;
}

void Region::run_alone(Crew& crew) const {
  Worker worker(0, crew.scratch(0), interrupt_check(), nullptr);
  std::optional<Profile> profile;
  if (Profile::is_wanted()) profile.emplace();
  size_t number = 0;
  try {
    for (; number < stages_.size(); ++number) {
      const auto& [tasks, run, op, slice, weights_of] = stages_[number];
      if (number % kBriefStagesBetweenPolls == 0) worker.poll();
      if (profile) profile->begin_stage(stages_[number], links_[number].needed_by);
      for (int64_t task = 0, count = count_of(tasks); task < count; ++task) {
        if (!tasks.are_brief) worker.poll();
        if (profile) profile->begin_task();
        run(task, worker);
        if (profile) profile->end_task();
      }
    }
  } catch (const std::exception&) {
    rethrow_naming(stages_[number].op);
  }
  if (profile) profile->save();
}

void Region::run(Crew& crew, const Settings& settings) {
  crew.open(settings.threads);
  const int workers = static_cast<int>(std::min<int64_t>(settings.threads, width_));
  if (workers == 1 || Profile::is_wanted()) {
    run_alone(crew);
    return crew.even_out(1);
  }
  if (progress_.size() != stages_.size()) {
    for (Lane& lane : lanes_) lane.ready = std::vector<std::atomic<int>>(lane.stages);
    progress_ = std::vector<Progress>(stages_.size());
  }
  // The others may do all the tasks before the caller gets to ask.
  Worker(0, crew.scratch(0), interrupt_check(), nullptr).poll();
  SharedRun shared(*this, crew, settings.threads);
  share_out(shared, workers, settings);
  shared.work(SharedWork::kAll);
  crew.even_out(settings.threads);
  shared.rethrow();
}

void run_tasks(int64_t count, std::function<void(int64_t task, Worker& worker)> run) {
  const Settings settings = current_settings();
  Region region;
  region.add({{count}, std::move(run)}, {});
  region.run(CrewLease(settings).crew(), settings);
}

}  // namespace moemesh::workers
