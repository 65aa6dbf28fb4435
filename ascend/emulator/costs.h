// What a launch of the FFN would cost on a card, from the emulator's counts.
#pragma once

#include <algorithm>

#include "emulator/launch.h"
#include "host/problem.h"

namespace ascend_sim {

struct FfnCosts {
  double weight_reads;   // bytes read from GM, for each byte of the experts that have tokens
  double moved_bytes;    // to and from GM, the workspace included
  double vector_cycles;  // of the busiest vector core
  // The busiest Cube core against the mean of all the chip's.
  double byte_imbalance;
  double cycle_imbalance;
  // A lower bound on the time: inputs and outputs cross HBM at its peak, the workspace stays in L2,
  // and no core waits.
  double roofline_seconds;
};

struct CubeLoad {
  double total = 0;
  double critical = 0;  // a barrier waits for the busiest core, so the phases' maxima are added

  double imbalance(int cores) const { return total == 0 ? 1 : critical * cores / total; }
};

inline CubeLoad cube_load(const Report& report, uint64_t CubeWork::*measure) {
  CubeLoad load;
  for (const auto& phase : report.phases) {
    uint64_t busiest = 0;
    for (const CubeWork& work : phase) {
      load.total += static_cast<double>(work.*measure);
      busiest = std::max(busiest, work.*measure);
    }
    load.critical += static_cast<double>(busiest);
  }
  return load;
}

inline FfnCosts ffn_costs(const Soc& soc, const Report& report, const moe_ascend::Problem& problem,
                          const std::vector<int32_t>& ids) {
  const CubeLoad bytes = cube_load(report, &CubeWork::weight_bytes);
  const CubeLoad cycles = cube_load(report, &CubeWork::cycles);
  const int cores = soc.platform.cube_cores;
  const auto moved = [&report](const std::string& name) {
    const auto found = report.moved_bytes.find(name);
    return found == report.moved_bytes.end() ? 0 : static_cast<double>(found->second);
  };
  double all = 0, quantised = 0;
  for (const auto& entry : report.moved_bytes) all += moved(entry.first);
  for (const std::string name : {"gate", "up", "down"}) {
    quantised += moved(name) + moved(name + "_group_scales") + moved(name + "_zero_points");
  }
  const auto vector_cycles = static_cast<double>(report.vector_cycles);
  return {(problem.has_groups() ? quantised : bytes.total) /
              static_cast<double>(touched_weight_bytes(problem, ids)),
          all,
          vector_cycles,
          bytes.imbalance(cores),
          cycles.imbalance(cores),
          std::max((all - moved(kWorkspace)) / soc.hbm_bytes_per_second,
                   std::max(cycles.critical, vector_cycles) / soc.clock_hz)};
}

}  // namespace ascend_sim
