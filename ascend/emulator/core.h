// The state of a running launch. Private to the emulator.
//
// Instructions execute in program order, so results are those of a correctly synchronised kernel.
// Whether the kernel is correctly synchronised is judged apart, with vector clocks: every pipe of
// every core is an agent, flags and barriers carry one agent's clock to another, and an access must
// be ordered after each earlier one that it conflicts with. No verdict depends on timing.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "emulator/launch.h"

namespace ascend_sim {

constexpr size_t kPipes = 5;
constexpr uint64_t kBlock = 32;  // bytes: the unit of UB
constexpr int kEventIds = 6;     // 6 and 7 are reserved
constexpr int kCrossCoreIds = 15;

constexpr size_t index_of(Pipe pipe) { return static_cast<size_t>(pipe); }
const char* name_of(Pipe pipe);
std::string text_of(Site site);

// For each agent, how many of its instructions are known to be complete.
using Clock = std::vector<uint32_t>;

struct Instruction {
  Pipe pipe;
  uint32_t agent;
  uint32_t time;  // from 1, in its pipe
  Site site;
};

// --- UB

struct BlockHistory {
  uint32_t written = 0;
  Pipe writer = Pipe::kScalar;
  bool unread_load = false;
  std::array<uint32_t, kPipes> read{};
};

struct Buffer {
  enum class State : uint8_t { kUsable, kFree, kQueued, kReset };
  uint64_t address;
  uint64_t bytes;
  State state;
  uint32_t lease = 0;
  int event_id = -1;  // set by EnQue or FreeTensor, and not yet awaited
};

struct Queue {
  Event filled;
  size_t depth;
  std::vector<int> buffers;
  size_t cursor = 0;
  std::deque<int> waiting{};
  bool reset = false;
};

struct UnifiedBuffer {
  std::vector<uint8_t> data;
  std::vector<uint8_t> undefined;  // non-zero for bytes never written, or computed from such
  std::vector<BlockHistory> history;
  std::vector<Buffer> buffers;
  std::vector<Queue> queues;
  uint64_t reserved = 0;
  int live_buffers = 0;
  bool pipe_open = false;
};

// --- GM

struct Segment {
  uint64_t end;
  Instruction write;
  std::vector<Instruction> reads;  // since then, the last of each agent
};

struct Region {
  enum class Kind : uint8_t { kInput, kOutput, kWorkspace };
  std::string name;
  uint8_t* data;
  uint64_t bytes;
  Kind kind;
  std::map<uint64_t, Segment> written{};  // by first byte
};

// --- Cores

struct Flag {
  std::optional<Clock> raised;
  bool held_by_queue = false;
};

struct Chip;

struct Core {
  Chip* chip = nullptr;
  bool is_cube = false;
  int index = 0;
  uint32_t first_agent = 0;
  std::array<Clock, kPipes> known;
  std::array<std::vector<Site>, kPipes> issued;
  std::array<std::array<std::array<Flag, kEventIds>, kPipes>, kPipes> flags;
  Clock known_at_invalidation;
  bool ieee_overflow = false;
  UnifiedBuffer ub;
  const Matmul* active_matmul = nullptr;
  size_t phase = 0;
  std::vector<uint64_t> moved_bytes;  // by region
  Report report;                      // this core's share; each phase has one entry

  // Guarded by Chip::mutex.
  std::array<std::deque<Clock>, kCrossCoreIds> sent;  // waiting for the other senders
  std::array<std::deque<Clock>, kCrossCoreIds> received;
  int awaited_id = -1;
  Site awaited_at;
  bool may_run = false;
  std::condition_variable resume;

  std::string name() const;
  [[noreturn]] void fail(Rule rule, Site site, const std::string& message) const;
  void require(bool holds, Rule rule, Site site, const char* message) const {
    if (!holds) fail(rule, site, message);
  }
  void require_range(const char* what, int64_t value, int64_t low, int64_t high, Site site) const;

  Instruction issue(Pipe pipe, Site site);
  // Whether `pipe` starts its next instruction only after that one of `agent` is complete.
  bool is_after(Pipe pipe, uint32_t agent, uint32_t time) const {
    if (pipe == Pipe::kScalar && agent == first_agent) return true;
    return known[index_of(pipe)][agent] >= time;
  }
  // What is complete once the pipe has drained.
  Clock drained(Pipe pipe) const;
  void learn(Pipe pipe, const Clock& clock);
  void drain_all();
};

struct Chip {
  const Soc& soc;
  const Launch& launch;
  const LaunchOptions& options;
  TaskType task_type;
  std::vector<std::unique_ptr<Core>> cores{};  // the Cube cores first
  size_t cube_count = 0;
  std::vector<Region> regions{};
  std::atomic<bool> abandoned{false};

  std::mutex mutex{};  // guards Region::written and everything below
  std::deque<Core*> ready{};
  int running = 0;
  std::exception_ptr failure{};
  std::condition_variable idle{};  // no core runs any more, or the launch has failed

  // Gives the core's turn away until `wake`.
  void suspend(Core& core, std::unique_lock<std::mutex>& lock);
  void wake(Core& core);
};

Core& this_core();

// The same before an instruction that takes time. Unwinds the core if its launch has failed.
Core& working_core();

// False when the launch options remove the synchronisation on this line.
bool keeps_sync(Core& core, Site site);

// The flags behind queues, which pick their own ids.
int raise_queue_flag(Core& core, Event event, Site site);
void await_queue_flag(Core& core, Event event, int id);

// kPeek checks like kRead but leaves no trace: for a source that is also the target.
enum class Access : uint8_t { kPeek, kRead, kWrite };

// Both check and record an access. The first returns its address in UB.
uint64_t touch(Core& core, const Instruction& by, Access access, const Local& at, uint64_t bytes);
uint8_t* touch(Core& core, const Instruction& by, Access access, Global at, uint64_t bytes);

// The core of the calling thread, which must be a vector core.
Core& vector_core(Site site);
void require_aligned(const Core& core, const Local& at, uint64_t boundary, Site site);
void require_defined(const Core& core, uint64_t address, uint64_t bytes, Site site);

void check_buffers_at_exit(Core& core);
void check_flags_at_exit(const Core& core);
void check_regions_apart(const Chip& chip);
void check_outputs_written(const Chip& chip);

}  // namespace ascend_sim
