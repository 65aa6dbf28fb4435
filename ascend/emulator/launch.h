// Runs a kernel on an emulated 910B, one thread for each core.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "emulator/engine.h"
#include "op_host/moe_plan.h"

namespace ascend_sim {

struct Soc {
  std::string name;
  moe_ascend::Platform platform;
  double clock_hz;
  double hbm_bytes_per_second;
};

// "910B1" to "910B4", with or without "Ascend" before it.
Soc find_soc(const std::string& name);

enum class Rule : uint8_t {
  kCapacity,       // buffers, queues or event ids beyond what a core has
  kAlignment,      // an operand off its boundary
  kParameter,      // a count, mask, stride or id out of range
  kBounds,         // an access past its tensor, or a write to an input
  kDtype,          // a type or rounding mode that the instruction lacks
  kUninitialized,  // unwritten bytes reach a result, or an output is left unwritten
  kUnreadLoad,     // loaded data is overwritten before anything read it
  kOverlap,        // source and target overlap without being the same
  kBufferUse,      // a tensor used outside its lease, freed twice or never freed
  kPipeHazard,     // two accesses of one core with no barrier or flag between them
  kCoreRace,       // the same, of two cores
  kStaleCache,     // a scalar read of GM that the scalar cache may answer with old data
  kFlag,           // a flag set twice, left set or counted past 15
  kDeadlock,
  kWrongCore,  // an instruction on a core, or in a task type, that lacks it
  kMatmul,     // an invalid TCubeTiling or order of calls
};

const char* name_of(Rule rule);

class Fault : public std::runtime_error {
 public:
  Fault(Rule rule, const std::string& message) : std::runtime_error(message), rule_(rule) {}
  Rule rule() const { return rule_; }

 private:
  Rule rule_;
};

struct TensorArgument {
  const char* name;
  void* data;
  size_t bytes;
  bool is_output;
};

// File name without its folder, and line.
using SourceLine = std::pair<std::string, int>;

struct LaunchOptions {
  int threads = 1;  // cores that run at the same time
  // For showing that a synchronisation is needed: those on these lines do nothing.
  std::set<SourceLine> removed_syncs;
  bool list_syncs = false;
  // Runs now and then on the launching thread, and throws to stop the launch.
  std::function<void()> check_interrupt{};
  std::function<std::thread(std::function<void()>)> start_thread = [](std::function<void()> body) {
    return std::thread(std::move(body));
  };
};

struct Launch {
  std::function<void(uint8_t* workspace, uint8_t* tiling)> entry;
  std::vector<TensorArgument> tensors;
  uint32_t block_dim = 1;
  uint64_t workspace_bytes = 0;
  const void* tiling = nullptr;
  size_t tiling_bytes = 0;
  uint8_t* workspace = nullptr;  // null: the launch has its own
};

struct CubeWork {
  uint64_t weight_bytes = 0;  // of the B operand, from GM
  uint64_t cycles = 0;        // one for each 16 x 16 x 16 product, or 16 x 16 x 32 of int8
};

inline constexpr const char* kWorkspace = "the workspace";

struct Report {
  int cube_cores = 0;
  int vector_cores = 0;
  // The most that any core reserved.
  uint64_t ub = 0, l1 = 0, l0a = 0, l0b = 0, l0c = 0;
  // Read and written, by the tensor's name or kWorkspace.
  std::map<std::string, uint64_t> moved_bytes;
  uint64_t vector_cycles = 0;  // of the busiest vector core
  // [phase][Cube core]. A barrier over all cores ends a phase.
  std::vector<std::vector<CubeWork>> phases;
  std::set<SourceLine> syncs;  // with LaunchOptions::list_syncs
};

// What a kernel may reserve, after the API's own share.
uint64_t usable_ub(const Soc& soc);

// Throws the first Fault of any core.
Report run(const Soc& soc, const Launch& launch, const LaunchOptions& options = {});

}  // namespace ascend_sim
