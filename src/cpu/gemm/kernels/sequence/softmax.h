#pragma once

#include "cpu/gemm/kernels/common/rows.h"
#include "cpu/gemm/kernels/sequence_contract.h"

namespace moemesh::cpu {

/// Adding it leaves a float's nearest integer in its low bits.
inline constexpr float kRounder = 0x1.8p23F;

/// `floor` where the values are below it. NaN passes.
template <class V>
MOEMESH_INLINE V at_least(V values, V floor) {
  return floor > values ? floor : values;
}

/// 2^x for x up to 0, and exactly 0 from -127 down. Degree 4 is right to 5e-5, and 6 to 2e-7.
template <class S, int Degree = 6>
MOEMESH_INLINE typename S::Floats power_of_two(typename S::Floats x) {
  using Floats = typename S::Floats;
  constexpr float kTaylor[] = {1.0F,           0.693147181F,   0.240226507F,   0.0555041087F,
                               0.00961812911F, 0.00133335581F, 0.000154035304F};
  x = at_least(x, splat<Floats>(-127.0F));
  const Floats shifted = x + (kRounder + 127);
  const Floats fraction = x - (shifted - (kRounder + 127));
  auto series = splat<Floats>(kTaylor[Degree]);
  MOEMESH_UNROLL
  for (int term = Degree - 1; term >= 0; --term) {
    series = S::fma(series, fraction, splat<Floats>(kTaylor[term]));
  }
  return series * as<Floats>(as<typename S::Words>(shifted) << 23);
}

/// A hidden cell's score may be anything, even NaN.
template <class V>
MOEMESH_INLINE V masked(V scores, V mask) {
  return mask == kHidden ? mask : scores + mask;
}

template <class S>
void cap_scores(float* scores, int64_t count, float softcap) {
  for (int64_t index = 0; softcap != 0 && index < count; index += S::kLanes) {
    store(scores + index, soft_limit<S>(load<typename S::Floats>(scores + index), softcap).value);
  }
}

}  // namespace moemesh::cpu
