#pragma once

#include "cpu/gemm/kernels/common/vectors.h"

namespace moemesh::cpu {

template <int Parity>
struct PickAlternate {
  static constexpr int at(int lane) { return 2 * lane + Parity; }
};

/// Combines neighbouring lanes: those of `first` fill the low half, those of `second` the high.
template <class V, class Combine>
MOEMESH_INLINE V combine_neighbours(V first, V second, Combine combine) {
  return combine(shuffle<PickAlternate<0>>(first, second),
                 shuffle<PickAlternate<1>>(first, second));
}

/// Lane i of the result combines all the lanes of vectors[i]. This takes a few operations for each
/// vector and has no long chain, unlike reducing them one by one.
template <class S, int Count, class V, class Combine>
MOEMESH_INLINE V reduce_each(const V* vectors, Combine combine) {
  static_assert(Count <= S::kLanes && (Count & (Count - 1)) == 0);
  V level[Count];
  MOEMESH_UNROLL
  for (int index = 0; index < Count; ++index) level[index] = vectors[index];
  MOEMESH_UNROLL
  for (int round = 1; round <= __builtin_ctz(S::kLanes); ++round) {
    const int pairs = Count >> round;
    MOEMESH_UNROLL
    for (int pair = 0; pair < pairs; ++pair) {
      level[pair] = combine_neighbours(level[2 * pair], level[2 * pair + 1], combine);
    }
    if (pairs == 0) level[0] = combine_neighbours(level[0], level[0], combine);
  }
  return level[0];
}

}  // namespace moemesh::cpu
