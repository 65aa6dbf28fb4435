#pragma once

#include "cpu/gemm/kernels/common/repack.h"

// A set that multiplies bytes in pairs is fastest when it can add several pairs in an int16 lane.
// With large weight codes, that is safe only if the lane's activations are not all large too. So a
// unit's peak gets a code below 127 where that is needed. Such a unit has many values near its
// peak, and is rounded more finely than most to begin with.
namespace moemesh::cpu {

/// Which of a unit's values meet in one int16 lane.
enum class LaneSharing : uint8_t {
  Unlimited,
  Halves,    // the first 16, and the last 16
  TwoQuads,  // of each 8: the first two of both quads, and the last two
};

constexpr int lane_of(LaneSharing sharing, int index) {
  return sharing == LaneSharing::Halves ? index / 16 : index / 8 * 2 + index / 2 % 2;
}

/// Of this many codes, from the largest that is safe, the one that rounds the unit best is taken.
/// That wins back what the coarser step costs.
inline constexpr int kPeakCodesTried = 6;

/// The code for the peak of each of S::kLanes units. Times `boost` and `inverse`, that peak is 1.
template <class S, LaneSharing Sharing, int LargestWeight>
MOEMESH_INLINE typename S::Floats peak_codes(const float* values, typename S::Floats boost,
                                             typename S::Floats inverse) {
  using Floats = typename S::Floats;
  constexpr int kSharedLanes = lane_of(Sharing, kDepthUnit - 1) + 1;
  // Rounding adds up to a half to each code.
  constexpr int kMostTotal = INT16_MAX / LargestWeight - kDepthUnit / kSharedLanes / 2;

  Floats magnitudes[kDepthUnit];
  MOEMESH_NO_UNROLL
  for (int first = 0; first < kDepthUnit; first += S::kLanes) {
    typename S::Words columns[S::kLanes];
    read_square<S>(reinterpret_cast<const std::byte*>(values + first), 4 * kDepthUnit, columns);
    MOEMESH_UNROLL
    for (int index = 0; index < S::kLanes; ++index) {
      magnitudes[first + index] = as<Floats>(columns[index] & 0x7fffffffU) * boost * inverse;
    }
  }

  Floats totals[kSharedLanes] = {};
  MOEMESH_UNROLL
  for (int index = 0; index < kDepthUnit; index += 2) {
    totals[lane_of(Sharing, index)] += magnitudes[index] + magnitudes[index + 1];
  }
  auto fullest = splat<Floats>(1.0F);
  MOEMESH_UNROLL
  for (const Floats total : totals) fullest = total > fullest ? total : fullest;
  const auto safe = __builtin_convertvector(float{kMostTotal} / fullest, typename S::Ints);
  const auto largest = __builtin_convertvector(safe < 127 ? safe : 127, Floats);

  Floats errors[kPeakCodesTried] = {};
  MOEMESH_NO_UNROLL
  for (const Floats magnitude : magnitudes) {
    MOEMESH_UNROLL
    for (int less = 0; less < kPeakCodesTried; ++less) {
      const Floats code = largest - static_cast<float>(less);
      const Floats rounded = S::fma(magnitude, code, splat<Floats>(0x1.8p23F)) - 0x1.8p23F;
      const Floats error = S::fma(magnitude, code, -rounded);
      errors[less] = S::fma(error, error, errors[less]);
    }
  }
  Floats best = largest;
  Floats least = splat<Floats>(__builtin_inff());
  MOEMESH_UNROLL
  for (int less = 0; less < kPeakCodesTried; ++less) {
    const Floats code = largest - static_cast<float>(less);
    const Floats error = errors[less] / (code * code);
    best = error < least ? code : best;
    least = error < least ? error : least;
  }
  return best;
}

}  // namespace moemesh::cpu
