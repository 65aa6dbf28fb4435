#pragma once

#include "cpu/kernels/common/vectors.h"

namespace moemesh::cpu {

template <int Distance>
struct PickAcross {
  static constexpr int at(int lane) { return lane ^ Distance; }
};

template <int Parity>
struct PickAlternate {
  static constexpr int at(int lane) { return 2 * lane + Parity; }
};

/// Combines the lanes that are equal modulo Keep, leaving each result in all of its lanes.
template <int Keep, int Distance, class V, class Combine>
MOEMESH_INLINE V fold_lanes(V lanes, Combine combine) {
  if constexpr (Distance < Keep) {
    return lanes;
  } else {
    return fold_lanes<Keep, Distance / 2>(
        combine(lanes, shuffle<PickAcross<Distance>>(lanes, lanes)), combine);
  }
}

/// Rounds activations to int8 with one scale for each 32, for weights with the given traits.
template <class S, int Zero, int Group, bool Int16Sums, bool EvensFirst>
void prepare_int8(const float* values, int64_t count, std::byte* prepared) {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  constexpr int kVectors = kDepthUnit / S::kLanes;
  constexpr int kGroups = kDepthUnit / Group;
  const auto larger = [](Ints left, Ints right) { return left > right ? left : right; };
  const auto add = [](Ints left, Ints right) { return left + right; };

  for (int64_t first = 0; first < count; first += kDepthUnit) {
    Floats unit[kVectors];
    // Magnitudes compare as integers, where NaN is the largest and so reaches the scale.
    Ints largest{};
    MOEMESH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const float* source = values + first;
      if constexpr (EvensFirst) {
        source += v % (kVectors / 2) * 2 * S::kLanes;
        const auto low = load<Floats>(source);
        const auto high = load<Floats>(source + S::kLanes);
        unit[v] = v < kVectors / 2 ? shuffle<PickAlternate<0>>(low, high)
                                   : shuffle<PickAlternate<1>>(low, high);
      } else {
        unit[v] = load<Floats>(source + v * S::kLanes);
      }
      largest = larger(largest, as<Ints>(unit[v]) & 0x7fffffff);
    }
    const float peak = as<Floats>(fold_lanes<1, S::kLanes / 2>(largest, larger))[0];

    // 127 / peak would overflow for the tiniest peaks, so those are raised first.
    const float boost = peak < 0x1p-100F ? 0x1p64F : 1.0F;
    const float inverse = peak > 0 ? 127.0F / (peak * boost) : 0.0F;
    auto* block = reinterpret_cast<Int8Block*>(prepared) + first / kDepthUnit;
    Ints group_sums[kGroups] = {};
    MOEMESH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      const auto codes =
          signed_byte<S>(as<typename S::Words>(unit[v] * boost * inverse + 0x1.8p23F), 0);
      S::store_bytes(block->codes + v * S::kLanes, codes);
      group_sums[v * S::kLanes / Group] += as<Ints>(codes);
    }

    int32_t total = 0;
    block->bias[1] = 0;
    MOEMESH_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const Ints by_place = fold_lanes<4, S::kLanes / 2>(group_sums[group], add);
      // An int16 lane sums the first or the last two values of every quad.
      const int32_t front = by_place[0] + by_place[1];
      const int32_t back = by_place[2] + by_place[3];
      const uint32_t pair = (static_cast<uint32_t>(-Zero * front) & 0xffffU) |
                            static_cast<uint32_t>(-Zero * back) << 16;
      block->bias[group] = Int16Sums ? static_cast<int32_t>(pair) : -Zero * (front + back);
      total += front + back;
    }
    block->scale = peak / 127.0F;
    block->sum = block->scale * static_cast<float>(total);
  }
}

}  // namespace moemesh::cpu
