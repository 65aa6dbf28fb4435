// Starts the cores, takes turns among them and gathers their reports.
#include <algorithm>
#include <chrono>
#include <thread>

#include "emulator/core.h"

namespace ascend_sim {
namespace {

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kLostToMixing = 256;  // of UB and of L1; the platform reports them without it

thread_local Core* current_core = nullptr;
thread_local std::optional<TaskType> announced_type;

// Unwinds a core whose launch has already failed elsewhere.
struct Abandoned : std::exception {};

// Stands for the system's part of the workspace, which kernels must not touch.
uint8_t* system_workspace() {
  static uint8_t marker = 0;
  return &marker;
}

void abandon(Chip& chip, const std::exception_ptr& failure) {
  if (!chip.failure) chip.failure = failure;
  chip.abandoned = true;
  chip.idle.notify_one();
  for (const auto& core : chip.cores) core->resume.notify_one();
}

void report_any_deadlock(Chip& chip) {
  std::map<std::string, std::vector<const Core*>> waits;
  for (const auto& core : chip.cores) {
    if (core->awaited_id < 0) continue;
    waits["flag " + std::to_string(core->awaited_id) + " at " + text_of(core->awaited_at)]
        .push_back(core.get());
  }
  if (waits.empty()) return;
  std::string message = "deadlock: no core can go on";
  for (const auto& [place, cores] : waits) {
    message += "; " + cores.front()->name();
    if (cores.size() > 1) message += " and " + std::to_string(cores.size() - 1) + " more";
    message += " waiting for " + place;
  }
  abandon(chip, std::make_exception_ptr(Fault(Rule::kDeadlock, message)));
}

void hand_out_turns(Chip& chip) {
  while (chip.running < std::max(chip.options.threads, 1) && !chip.ready.empty()) {
    Core* core = chip.ready.front();
    chip.ready.pop_front();
    ++chip.running;
    core->may_run = true;
    core->resume.notify_one();
  }
  if (chip.running > 0) return;
  report_any_deadlock(chip);
  chip.idle.notify_one();
}

void await_turn(Core& core, std::unique_lock<std::mutex>& lock) {
  core.resume.wait(lock, [&core] { return core.may_run || core.chip->failure; });
  if (core.chip->failure) throw Abandoned();
}

void run_core(Core& core) {
  Chip& chip = *core.chip;
  current_core = &core;
  try {
    {
      std::unique_lock<std::mutex> lock(chip.mutex);
      await_turn(core, lock);
    }
    chip.launch.entry(system_workspace(),
                      static_cast<uint8_t*>(const_cast<void*>(chip.launch.tiling)));
    core.require(core.active_matmul == nullptr, Rule::kMatmul, {}, "a matmul lacks its End");
    check_buffers_at_exit(core);
    core.ub = {};
    const std::lock_guard<std::mutex> lock(chip.mutex);
    --chip.running;
    hand_out_turns(chip);
  } catch (...) {
    const std::lock_guard<std::mutex> lock(chip.mutex);
    abandon(chip, std::current_exception());
  }
}

TaskType task_type_of(const Launch& launch) {
  announced_type.reset();
  launch.entry(nullptr, nullptr);
  if (!announced_type) throw Fault(Rule::kWrongCore, "the entry lacks KERNEL_TASK_TYPE_DEFAULT");
  return *announced_type;
}

void add_cores(Chip& chip) {
  const bool mixed = chip.task_type == TaskType::kMixed;
  const size_t blocks = chip.launch.block_dim;
  const bool has_cube = chip.task_type != TaskType::kVectorOnly;
  const int limit = has_cube ? chip.soc.platform.cube_cores : chip.soc.platform.vector_cores;
  if (blocks < 1 || blocks > static_cast<size_t>(limit)) {
    throw Fault(Rule::kParameter, "block dim must be 1 to " + std::to_string(limit) + ", got " +
                                      std::to_string(blocks));
  }
  chip.cube_count = has_cube ? blocks : 0;
  const size_t total = mixed ? 3 * blocks : blocks;
  for (size_t i = 0; i < total; ++i) {
    auto core = std::make_unique<Core>();
    core->chip = &chip;
    core->is_cube = i < chip.cube_count;
    core->index = static_cast<int>(core->is_cube ? i : i - chip.cube_count);
    core->first_agent = static_cast<uint32_t>(i * kPipes);
    core->known.fill(Clock(total * kPipes));
    core->moved_bytes.resize(chip.launch.tensors.size() + 1);
    core->known_at_invalidation = core->known[0];
    chip.ready.push_back(core.get());
    chip.cores.push_back(std::move(core));
  }
}

void run_cores(Chip& chip) {
  std::vector<std::thread> threads;
  threads.reserve(chip.cores.size());
  std::unique_lock<std::mutex> lock(chip.mutex);
  try {
    for (const auto& core : chip.cores) {
      threads.push_back(chip.options.start_thread([own = core.get()] { run_core(*own); }));
    }
    hand_out_turns(chip);
    const auto has_ended = [&] { return chip.running == 0 || chip.failure; };
    while (chip.options.check_interrupt &&
           !chip.idle.wait_for(lock, std::chrono::milliseconds(20), has_ended)) {
      lock.unlock();
      chip.options.check_interrupt();
      lock.lock();
    }
  } catch (...) {
    if (!lock) lock.lock();
    abandon(chip, std::current_exception());
  }
  lock.unlock();
  for (std::thread& thread : threads) thread.join();
  if (chip.failure) std::rethrow_exception(chip.failure);
}

Report merge_reports(const Chip& chip) {
  Report all;
  all.cube_cores = static_cast<int>(chip.cube_count);
  all.vector_cores = static_cast<int>(chip.cores.size() - chip.cube_count);
  for (const auto& core : chip.cores) {
    const Report& own = core->report;
    for (const auto buffer : {&Report::ub, &Report::l1, &Report::l0a, &Report::l0b, &Report::l0c}) {
      all.*buffer = std::max(all.*buffer, own.*buffer);
    }
    for (size_t i = 0; i < chip.regions.size(); ++i) {
      all.moved_bytes[chip.regions[i].name] += core->moved_bytes[i];
    }
    all.vector_cycles = std::max(all.vector_cycles, own.vector_cycles);
    all.syncs.insert(own.syncs.begin(), own.syncs.end());
    for (size_t phase = 0; phase < own.phases.size(); ++phase) {
      // Cores that were not started count as idle.
      if (phase == all.phases.size()) all.phases.emplace_back(chip.soc.platform.cube_cores);
      all.phases[phase][static_cast<size_t>(core->index)] = own.phases[phase].front();
    }
  }
  return all;
}

}  // namespace

Soc find_soc(const std::string& name) {
  const auto part = [](const char* id, int cube_cores, double mhz, double hbm) {
    return Soc{id,
               {cube_cores, 2 * cube_cores, 192 * kKiB - kLostToMixing, 512 * kKiB - kLostToMixing,
                64 * kKiB, 64 * kKiB, 128 * kKiB},
               mhz * 1e6,
               hbm};
  };
  // The vendor's tuning guide gives these bandwidths without naming parts; the pairing is assumed.
  for (const Soc& soc : {part("910B1", 24, 1850, 1.6e12), part("910B2", 24, 1800, 1.6e12),
                         part("910B3", 20, 1800, 1.6e12), part("910B4", 20, 1500, 0.8e12)}) {
    if (name == soc.name || name == "Ascend" + soc.name) return soc;
  }
  throw std::invalid_argument("the SoC must be 910B1, 910B2, 910B3 or 910B4, got '" + name + "'");
}

uint64_t usable_ub(const Soc& soc) { return soc.platform.ub - 8 * kKiB; }

const char* name_of(Rule rule) {
  constexpr const char* kNames[] = {"capacity",    "alignment",     "parameter",   "bounds",
                                    "dtype",       "uninitialised", "unread load", "overlap",
                                    "buffer use",  "pipe hazard",   "core race",   "stale cache",
                                    "flag misuse", "deadlock",      "wrong core",  "matmul"};
  return kNames[static_cast<size_t>(rule)];
}

std::string text_of(Site site) {
  return site.line == 0 ? "exit" : std::string(site.file) + ":" + std::to_string(site.line);
}

Report run(const Soc& soc, const Launch& launch, const LaunchOptions& options) {
  Chip chip{soc, launch, options, task_type_of(launch)};
  add_cores(chip);
  // Left uninitialised: every read is checked against what has been written.
  const std::unique_ptr<uint8_t[]> own(
      launch.workspace == nullptr ? new uint8_t[launch.workspace_bytes + 1] : nullptr);
  chip.regions.push_back({kWorkspace, own ? own.get() : launch.workspace, launch.workspace_bytes,
                          Region::Kind::kWorkspace});
  for (const TensorArgument& tensor : launch.tensors) {
    chip.regions.push_back({tensor.name, static_cast<uint8_t*>(tensor.data), tensor.bytes,
                            tensor.is_output ? Region::Kind::kOutput : Region::Kind::kInput});
  }
  check_regions_apart(chip);
  run_cores(chip);
  for (const auto& core : chip.cores) check_flags_at_exit(*core);
  check_outputs_written(chip);
  return merge_reports(chip);
}

void Chip::suspend(Core& core, std::unique_lock<std::mutex>& lock) {
  core.may_run = false;
  --running;
  hand_out_turns(*this);
  await_turn(core, lock);
}

void Chip::wake(Core& core) {
  ready.push_back(&core);
  hand_out_turns(*this);
}

std::string Core::name() const {
  return (is_cube ? "Cube core " : "vector core ") + std::to_string(index);
}

void Core::fail(Rule rule, Site site, const std::string& message) const {
  throw Fault(
      rule, std::string(name_of(rule)) + " on " + name() + " at " + text_of(site) + ": " + message);
}

void Core::require_range(const char* what, int64_t value, int64_t low, int64_t high,
                         Site site) const {
  if (value >= low && value <= high) return;
  fail(Rule::kParameter, site,
       std::string(what) + " must be " + std::to_string(low) + " to " + std::to_string(high) +
           ", got " + std::to_string(value));
}

Core& this_core() {
  if (current_core == nullptr) {
    throw Fault(Rule::kWrongCore, "an entry must begin with KERNEL_TASK_TYPE_DEFAULT");
  }
  return *current_core;
}

Core& working_core() {
  Core& core = this_core();
  if (core.chip->abandoned) throw Abandoned();
  return core;
}

Core& vector_core(Site site) {
  Core& core = working_core();
  core.require(!core.is_cube, Rule::kWrongCore, site, "a Cube core has no UB and no vector unit");
  return core;
}

void close_pipe() noexcept {
  current_core->ub.pipe_open = false;  // only a TPipe that opened calls this, so there is a core
}

bool announce_task_type(TaskType type) {
  announced_type = type;
  return current_core == nullptr;
}

void read_tiling(void* target, const uint8_t* source, size_t bytes, Site site) {
  const Core& core = this_core();
  core.require(source == core.chip->launch.tiling && bytes == core.chip->launch.tiling_bytes,
               Rule::kBounds, site, "the tiling data is not what the host sent");
  std::memcpy(target, source, bytes);
}

bool on_cube_core() { return this_core().is_cube; }
int64_t core_index() { return this_core().index; }
int64_t block_dim() { return this_core().chip->launch.block_dim; }
void set_ieee_overflow(bool enabled) { this_core().ieee_overflow = enabled; }

int64_t sub_core_index() {
  const Core& core = this_core();
  return core.is_cube || core.chip->task_type != TaskType::kMixed ? 0 : core.index % 2;
}

uint8_t* user_workspace(uint8_t* workspace) {
  return workspace == system_workspace() ? this_core().chip->regions.front().data : nullptr;
}

}  // namespace ascend_sim
