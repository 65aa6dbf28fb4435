// Flags and barriers, within a core and between cores.
#include <algorithm>

#include "emulator/core.h"

namespace ascend_sim {
namespace {

constexpr size_t kMostPendingSets = 15;
constexpr int kLastUserId = 10;
constexpr int kAllCoresId = 13;
constexpr int kVectorCoresId = 14;

using Cores = std::vector<Core*>;

void join(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

std::string text_of(Event event, int id) {
  return std::string("flag ") + name_of(event.from) + "_" + name_of(event.to) + " " +
         std::to_string(id);
}

std::array<Flag, kEventIds>& flags_of(Core& core, Event event) {
  return core.flags[index_of(event.from)][index_of(event.to)];
}

Flag& checked_flag(Core& core, Event event, int id, Site site) {
  core.require_range("the event id", id, 0, kEventIds - 1, site);
  return flags_of(core, event)[static_cast<size_t>(id)];
}

Cores cores_from(const Chip& chip, size_t first, size_t count) {
  Cores cores;
  for (size_t i = first; i < first + count; ++i) cores.push_back(chip.cores[i].get());
  return cores;
}

Cores cores_like(const Core& core) {
  const Chip& chip = *core.chip;
  return core.is_cube ? cores_from(chip, 0, chip.cube_count)
                      : cores_from(chip, chip.cube_count, chip.cores.size() - chip.cube_count);
}

// The flag reaches the receivers once every sender has set it.
void send(Core& core, const Cores& senders, const Cores& receivers, const Clock& clock, int id,
          Site site) {
  const auto slot = static_cast<size_t>(id);
  const auto count = [&](std::deque<Clock>& pending, const Clock& added) {
    core.require(pending.size() < kMostPendingSets, Rule::kFlag, site,
                 "a cross-core flag is set more than 15 times without a wait");
    pending.push_back(added);
  };
  const std::lock_guard<std::mutex> lock(core.chip->mutex);
  count(core.sent[slot], clock);
  for (const Core* sender : senders) {
    if (sender->sent[slot].empty()) return;
  }
  Clock all = core.sent[slot].front();
  for (Core* sender : senders) {
    join(all, sender->sent[slot].front());
    sender->sent[slot].pop_front();
  }
  for (Core* receiver : receivers) {
    count(receiver->received[slot], all);
    if (receiver->awaited_id == id) {
      receiver->awaited_id = -1;
      core.chip->wake(*receiver);
    }
  }
}

void receive(Core& core, int id, Site site) {
  std::deque<Clock>& pending = core.received[static_cast<size_t>(id)];
  std::unique_lock<std::mutex> lock(core.chip->mutex);
  if (pending.empty()) {
    core.awaited_id = id;
    core.awaited_at = site;
    core.chip->suspend(core, lock);
  }
  core.learn(Pipe::kScalar, pending.front());
  pending.pop_front();
}

Core& mixed_core(Site site) {
  Core& core = this_core();
  core.require(core.chip->task_type == TaskType::kMixed, Rule::kWrongCore, site,
               "synchronisation between cores needs a MIX task type");
  return core;
}

}  // namespace

const char* name_of(Pipe pipe) {
  constexpr const char* kNames[] = {"S", "V", "MTE2", "MTE3", "FIX", "ALL"};
  return kNames[index_of(pipe)];
}

Instruction Core::issue(Pipe pipe, Site site) {
  std::vector<Site>& sites = issued[index_of(pipe)];
  sites.push_back(site);
  return {pipe, first_agent + static_cast<uint32_t>(pipe), static_cast<uint32_t>(sites.size()),
          site};
}

Clock Core::drained(Pipe pipe) const {
  Clock clock = known[index_of(pipe)];
  clock[first_agent + index_of(pipe)] = static_cast<uint32_t>(issued[index_of(pipe)].size());
  return clock;
}

void Core::learn(Pipe pipe, const Clock& clock) {
  if (pipe != Pipe::kScalar) {
    join(known[index_of(pipe)], clock);
    return;
  }
  // The scalar unit issues every instruction, so all pipes wait when it does.
  for (Clock& of_pipe : known) join(of_pipe, clock);
}

void Core::drain_all() {
  for (size_t pipe = 0; pipe < kPipes; ++pipe) {
    learn(Pipe::kScalar, drained(static_cast<Pipe>(pipe)));
  }
}

bool keeps_sync(Core& core, Site site) {
  const LaunchOptions& options = core.chip->options;
  if (!options.list_syncs && options.removed_syncs.empty()) return true;
  const char* slash = std::strrchr(site.file, '/');
  const SourceLine line(slash == nullptr ? site.file : slash + 1, site.line);
  if (options.list_syncs) core.report.syncs.insert(line);
  return options.removed_syncs.count(line) == 0;
}

int free_event_id(Event event, Site site) {
  Core& core = vector_core(site);
  const auto& flags = flags_of(core, event);
  for (size_t id = 0; id < flags.size(); ++id) {
    if (!flags[id].held_by_queue) return static_cast<int>(id);
  }
  core.fail(Rule::kCapacity, site, "queues hold every id of this event");
}

void set_flag(Event event, int id, Site site) {
  Core& core = vector_core(site);
  Flag& flag = checked_flag(core, event, id, site);
  if (!keeps_sync(core, site)) return;
  if (flag.raised) core.fail(Rule::kFlag, site, text_of(event, id) + " is already set");
  flag.raised = core.drained(event.from);
}

void wait_flag(Event event, int id, Site site) {
  Core& core = vector_core(site);
  Flag& flag = checked_flag(core, event, id, site);
  if (!keeps_sync(core, site)) return;
  if (flag.held_by_queue) core.fail(Rule::kFlag, site, text_of(event, id) + " belongs to a queue");
  if (!flag.raised) core.fail(Rule::kDeadlock, site, text_of(event, id) + " was never set");
  core.learn(event.to, *flag.raised);
  flag.raised.reset();
}

int raise_queue_flag(Core& core, Event event, Site site) {
  const int id = free_event_id(event, site);
  Flag& flag = flags_of(core, event)[static_cast<size_t>(id)];
  if (flag.raised) core.fail(Rule::kFlag, site, text_of(event, id) + " is already set");
  flag = {core.drained(event.from), true};
  return id;
}

void await_queue_flag(Core& core, Event event, int id) {
  Flag& flag = flags_of(core, event)[static_cast<size_t>(id)];
  if (flag.raised) core.learn(event.to, *flag.raised);
  flag = {};
}

void pipe_barrier(Pipe pipe, Site site) {
  Core& core = this_core();
  core.require(pipe != Pipe::kScalar, Rule::kParameter, site, "PIPE_S has no barrier");
  if (!keeps_sync(core, site)) return;
  if (pipe == Pipe::kAll) {
    core.drain_all();
  } else {
    core.learn(pipe, core.drained(pipe));
  }
}

void cross_core_set(int mode, Pipe pipe, int id, Site site) {
  Core& core = mixed_core(site);
  core.require_range("the flag id", id, 0, kLastUserId, site);
  core.require_range("the mode", mode, 0, 2, site);
  core.require(pipe != Pipe::kScalar && pipe != Pipe::kAll, Rule::kParameter, site,
               "a cross-core flag cannot follow PIPE_S or PIPE_ALL");
  core.require(core.is_cube ? pipe != Pipe::kVector && mode != 1 : pipe != Pipe::kFixpipe,
               Rule::kWrongCore, site, "this kind of core lacks that pipe or mode");
  if (!keeps_sync(core, site)) return;

  const Chip& chip = *core.chip;
  const auto group = static_cast<size_t>(core.is_cube ? core.index : core.index / 2);
  const Cores cube = cores_from(chip, group, 1);
  const Cores pair = cores_from(chip, chip.cube_count + 2 * group, 2);
  if (mode == 2) {
    send(core, core.is_cube ? cube : pair, core.is_cube ? pair : cube, core.drained(pipe), id,
         site);
  } else {
    const Cores peers = mode == 1 ? pair : cores_like(core);
    send(core, peers, peers, core.drained(pipe), id, site);
  }
}

void cross_core_wait(int id, Site site) {
  Core& core = mixed_core(site);
  core.require_range("the flag id", id, 0, kLastUserId, site);
  if (keeps_sync(core, site)) receive(core, id, site);
}

void sync_all(bool vector_only, Site site) {
  Core& core = mixed_core(site);
  core.require(!vector_only || !core.is_cube, Rule::kWrongCore, site,
               "SyncAll() is a barrier of the vector cores");
  if (!keeps_sync(core, site)) return;
  core.drain_all();
  const Cores peers =
      vector_only ? cores_like(core) : cores_from(*core.chip, 0, core.chip->cores.size());
  const int id = vector_only ? kVectorCoresId : kAllCoresId;
  send(core, peers, peers, core.known[0], id, site);
  receive(core, id, site);
  if (!vector_only) ++core.phase;
}

void check_flags_at_exit(const Core& core) {
  for (size_t from = 0; from < kPipes; ++from) {
    for (size_t to = 0; to < kPipes; ++to) {
      for (size_t id = 0; id < kEventIds; ++id) {
        if (!core.flags[from][to][id].raised) continue;
        const Event event{static_cast<Pipe>(from), static_cast<Pipe>(to)};
        core.fail(Rule::kFlag, {}, text_of(event, static_cast<int>(id)) + " is left set");
      }
    }
  }
  for (size_t id = 0; id < kCrossCoreIds; ++id) {
    if (core.sent[id].empty() && core.received[id].empty()) continue;
    core.fail(Rule::kFlag, {}, "cross-core flag " + std::to_string(id) + " is left set");
  }
}

}  // namespace ascend_sim
