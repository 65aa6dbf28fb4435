#pragma once

#include "cpu/gemm/kernels/common/peak_codes.h"
#include "cpu/gemm/kernels/common/reductions.h"

namespace moemesh::cpu {

/// 32 activations as the integer kernels read them.
template <int Sums>
struct Int8Block {
  int8_t codes[kDepthUnit];
  float scale;
  float sum[Sums];  ///< of each group's rounded values, for formats with an offset
  /// What each dot product starts from, to cancel the weights' zero point. With joined halves,
  /// there is one, and the second holds the halves' sums of codes as int16.
  int32_t bias[2];
};

template <class Decoder>
inline constexpr int kSumsFor = Decoder::kHasOffset ? kDepthUnit / Decoder::kGroup : 1;
template <class Decoder>
using Int8BlockFor = Int8Block<kSumsFor<Decoder>>;

template <int Run>
struct PickEvensFirst {
  static constexpr int at(int lane) { return lane % (Run / 2) * 2 + lane / (Run / 2); }
};

/// Pairs of lanes from the low or the high half of two vectors, in turn.
template <int Lanes, int High>
struct PickPairsInTurn {
  static constexpr int at(int lane) {
    return lane / 2 % 2 * Lanes + High * Lanes / 2 + lane / 4 * 2 + lane % 2;
  }
};

/// Vector `index` of a unit of 32 activations, in the order that the weights' codes have.
template <class S, int EvensFirst, bool JoinsHalves>
MOEMESH_INLINE typename S::Floats unit_vector(const float* unit, int index) {
  using Floats = typename S::Floats;
  if constexpr (JoinsHalves) {
    const auto first = load<Floats>(unit + index / 2 * S::kLanes);
    const auto second = load<Floats>(unit + index / 2 * S::kLanes + kDepthUnit / 2);
    return index % 2 == 0 ? shuffle<PickPairsInTurn<S::kLanes, 0>>(first, second)
                          : shuffle<PickPairsInTurn<S::kLanes, 1>>(first, second);
  } else if constexpr (EvensFirst == S::kLanes) {
    const auto run = load<Floats>(unit + index * S::kLanes);
    return shuffle<PickEvensFirst<EvensFirst>>(run, run);
  } else if constexpr (EvensFirst != 0) {
    constexpr int kHalf = EvensFirst / S::kLanes / 2;
    const float* pair = unit + index / (2 * kHalf) * EvensFirst + index % kHalf * 2 * S::kLanes;
    const auto low = load<Floats>(pair);
    const auto high = load<Floats>(pair + S::kLanes);
    return index % (2 * kHalf) < kHalf ? shuffle<PickAlternate<0>>(low, high)
                                       : shuffle<PickAlternate<1>>(low, high);
  } else {
    return load<Floats>(unit + index * S::kLanes);
  }
}

/// Rounds activations to int8 with one scale for each 32, for weights with the given traits.
/// It takes S::kLanes units at a time, so that their scales and sums are vectors too.
template <class S, int Zero, int Group, int Sums, bool Int16Sums, int EvensFirst, bool JoinsHalves,
          LaneSharing Sharing>
void prepare_int8(const float* values, int64_t count, std::byte* prepared) {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  using Words = typename S::Words;
  constexpr int kLanes = S::kLanes;
  constexpr int kVectors = kDepthUnit / kLanes;
  constexpr int kGroups = kDepthUnit / Group;
  const auto larger = [](Ints left, Ints right) { return left > right ? left : right; };
  const auto add = [](Words left, Words right) { return left + right; };
  // An int16 lane sums the first or the last two values of every quad, so those are summed apart.
  const auto is_back = as<Ints>(S::repeat_quad(Vector<uint32_t, 4>{0, 0, 1, 1})) != 0;

  for (int64_t first = 0; first < count; first += kLanes * kDepthUnit) {
    const int64_t units =
        count - first < kLanes * kDepthUnit ? (count - first) / kDepthUnit : kLanes;
    auto* blocks = reinterpret_cast<Int8Block<Sums>*>(prepared) + first / kDepthUnit;

    // Magnitudes compare as integers, where NaN is the largest and so reaches the scale.
    Ints largest[kLanes];
    for (int unit = 0; unit < kLanes; ++unit) {
      const float* source = values + first + (unit < units ? unit : 0) * kDepthUnit;
      largest[unit] = Ints{};
      MOEMESH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        largest[unit] = larger(largest[unit], load<Ints>(source + v * kLanes) & 0x7fffffff);
      }
    }
    const auto peak = as<Floats>(reduce_each<S, kLanes>(largest, larger));
    // 127 / peak would overflow for the tiniest peaks, so those are raised first.
    const Floats boost = peak < 0x1p-100F ? splat<Floats>(0x1p64F) : splat<Floats>(1.0F);
    const Floats raised = peak > 0 ? peak * boost : boost;
    Floats top = splat<Floats>(127.0F);
    if constexpr (Sharing != LaneSharing::Unlimited) {
      const float* source = values + first;
      float padded[kLanes * kDepthUnit];
      if (units < kLanes) {
        for (int unit = 0; unit < kLanes; ++unit) {
          __builtin_memcpy(padded + unit * kDepthUnit,
                           source + (unit < units ? unit : 0) * kDepthUnit, 4 * kDepthUnit);
        }
        source = padded;
      }
      top = peak_codes < S, Sharing, Zero == 0 ? 128 : Zero > (source, boost, 1.0F / raised);
    }
    const Floats inverse = top / raised;

    Words code_sums[kGroups][kLanes];
    for (int unit = 0; unit < kLanes; ++unit) {
      Words sums[kGroups] = {};
      MOEMESH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (unit >= units) break;
        const Floats scaled =
            unit_vector<S, EvensFirst, JoinsHalves>(values + first + unit * kDepthUnit, v) *
            boost[unit] * inverse[unit];
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        const Words codes = signed_byte<S>(as<Words>(scaled + 0x1.8p23F), 0);
        S::store_bytes(blocks[unit].codes + v * kLanes, codes);
        sums[v * kLanes / Group] += codes;
      }
      MOEMESH_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        code_sums[group][unit] = is_back ? sums[group] << 16 : sums[group];
      }
    }

    Words totals[Sums] = {};
    Words bias[2] = {};
    MOEMESH_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const Words both = reduce_each<S, kLanes>(code_sums[group], add);
      const auto front = as<Words>(as<Ints>(both << 16) >> 16);
      const auto back = as<Words>(as<Ints>(both - front) >> 16);
      constexpr auto kFactor = static_cast<uint32_t>(-Zero);
      bias[group] =
          Int16Sums ? (front * kFactor & 0xffffU) | back * kFactor << 16 : (front + back) * kFactor;
      if constexpr (JoinsHalves) bias[1] = (front & 0xffffU) | back << 16;
      totals[group % Sums] += front + back;
    }
    const Floats scale = peak / top;
    Floats sums[Sums];
    MOEMESH_UNROLL
    for (int group = 0; group < Sums; ++group) sums[group] = scale * to_floats<S>(totals[group]);
    for (int unit = 0; unit < units; ++unit) {
      blocks[unit].scale = scale[unit];
      MOEMESH_UNROLL
      for (int group = 0; group < Sums; ++group) blocks[unit].sum[group] = sums[group][unit];
      blocks[unit].bias[0] = static_cast<int32_t>(bias[0][unit]);
      blocks[unit].bias[1] = static_cast<int32_t>(bias[1][unit]);
    }
  }
}

template <class S, int Sums>
bool shrink_int8(std::byte* prepared, int64_t count) {
  auto* blocks = reinterpret_cast<Int8Block<Sums>*>(prepared);
  for (auto* block = blocks; block != blocks + count / kDepthUnit; ++block) {
    if (__builtin_isfinite(block->scale) == 0) return false;
    block->scale *= kShrinkFactor;
    // The sums may have overflowed, so they are taken again.
    const int8_t* code = block->codes;
    for (float& sum : block->sum) {
      int total = 0;
      for (int index = 0; index < kDepthUnit / Sums; ++index) total += *code++;
      sum = block->scale * static_cast<float>(total);
    }
  }
  return true;
}

}  // namespace moemesh::cpu
