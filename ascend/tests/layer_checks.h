// Ways to edit a problem and to check its run, shared by the tests of the operators.
#pragma once

#include <algorithm>

#include "emulator/sim_device.h"
#include "host/reference.h"
#include "tests/harness.h"

namespace ascend_test {

using namespace moe_ascend;
using ascend_sim::SimDevice;

// A 910B1 with fewer cores, so that a small problem gives each of them many blocks.
inline ascend_sim::Soc soc_with(int cube_cores) {
  ascend_sim::Soc soc = ascend_sim::find_soc("910B1");
  soc.platform.cube_cores = cube_cores;
  soc.platform.vector_cores = 2 * cube_cores;
  return soc;
}

inline void fill(const Problem& problem, std::vector<uint16_t>& values, int64_t first,
                 int64_t count, float value) {
  std::fill_n(values.begin() + first, count, static_cast<uint16_t>(encode(problem.type, value)));
}

inline void scale(const Problem& problem, std::vector<uint16_t>& values, int64_t first,
                  int64_t count, float factor) {
  std::for_each(values.begin() + first, values.begin() + first + count, [&](uint16_t& value) {
    value = static_cast<uint16_t>(encode(problem.type, factor * decode(problem.type, value)));
  });
}

inline void expect_close(const std::string& what, const std::vector<double>& result,
                         const std::vector<double>& reference) {
  const Accuracy accuracy = measure_accuracy(result, reference);
  expect(accuracy.passes(), what + ": " + accuracy.text());
}

}  // namespace ascend_test
