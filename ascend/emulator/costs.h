// What a launch of the FFN would cost on a card, from the emulator's counts.
#pragma once

#include <algorithm>

#include "emulator/launch.h"
#include "host/problem.h"

namespace ascend_sim {

struct FfnCosts {
  double weight_reads;  // bytes read from GM, for each byte of the experts that have tokens
  // The busiest Cube core against the mean of all the chip's.
  double byte_imbalance;
  double cycle_imbalance;
  // A lower bound on the time: inputs and outputs cross HBM at its peak, the workspace stays in L2,
  // and the Cube never waits.
  double roofline_seconds;
};

struct CubeLoad {
  double total = 0;
  double critical = 0;  // a barrier waits for the busiest core, so the phases' maxima are added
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
  return {bytes.total / static_cast<double>(touched_weight_bytes(problem, ids)),
          bytes.critical * cores / bytes.total, cycles.critical * cores / cycles.total,
          std::max(static_cast<double>(report.tensor_bytes) / soc.hbm_bytes_per_second,
                   cycles.critical / soc.clock_hz)};
}

}  // namespace ascend_sim
