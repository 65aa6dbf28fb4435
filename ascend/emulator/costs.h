// What a launch of MoeExpertFfn would cost on a card, from the emulator's counts.
#pragma once

#include <algorithm>

#include "emulator/launch.h"
#include "host/problem.h"

namespace ascend_sim {

struct FfnCosts {
  double weight_reads;  // bytes read from GM, for each byte of the experts that have tokens
  // The busiest Cube core against the mean of all the chip's. A barrier waits for the busiest of
  // each stage, so the stages' maxima are added.
  double byte_imbalance;
  double cycle_imbalance;
  double roofline_seconds;
};

// A lower bound on the time: inputs and outputs cross HBM at its peak, the workspace stays in L2,
// and the Cube never waits.
inline double roofline_seconds(const Soc& soc, const Report& report) {
  uint64_t cycles = 0;
  for (const auto& phase : report.phases) {
    uint64_t busiest = 0;
    for (const CubeWork& work : phase) busiest = std::max(busiest, work.cycles);
    cycles += busiest;
  }
  return std::max(static_cast<double>(report.tensor_bytes) / soc.hbm_bytes_per_second,
                  static_cast<double>(cycles) / soc.clock_hz);
}

inline FfnCosts ffn_costs(const Soc& soc, const Report& report, const moe_ascend::Dimensions& size,
                          const std::vector<int32_t>& ids) {
  const auto total_and_imbalance = [&](uint64_t CubeWork::*measure) {
    double total = 0;
    double critical = 0;
    for (const auto& phase : report.phases) {
      double busiest = 0;
      for (const CubeWork& work : phase) {
        total += static_cast<double>(work.*measure);
        busiest = std::max(busiest, static_cast<double>(work.*measure));
      }
      critical += busiest;
    }
    return std::make_pair(total, critical * soc.platform.cube_cores / total);
  };
  const auto [bytes, byte_imbalance] = total_and_imbalance(&CubeWork::weight_bytes);
  return {bytes / static_cast<double>(touched_weight_bytes(size, ids)), byte_imbalance,
          total_and_imbalance(&CubeWork::cycles).second, roofline_seconds(soc, report)};
}

}  // namespace ascend_sim
