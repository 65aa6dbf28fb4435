#pragma once

#include "cpu/gemm/kernels/common/vectors.h"

namespace moemesh::cpu {

/// A tile's float32 sums for Tokens tokens by Vectors vectors of rows, held in registers.
template <class S, int Tokens, int Vectors>
struct TileSums {
  using Floats = typename S::Floats;
  static constexpr int kRows = Vectors * S::kLanes;
  static constexpr int kPasses = kPanelRows / kRows;
  static_assert(kPanelRows % kRows == 0);

  Floats at[Tokens][Vectors];

  MOEMESH_INLINE TileSums(const Tile& tile, int first_row) {
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const float* row = tile.out + token * tile.out_stride + first_row;
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        at[token][v] = tile.accumulate ? load<Floats>(row + v * S::kLanes) : Floats{};
      }
    }
  }

  MOEMESH_INLINE void write(const Tile& tile, int first_row) const {
    float* row = tile.out + first_row;
    const int64_t stride = tile.out_stride;
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        store(row + token * stride + v * S::kLanes, at[token][v]);
      }
    }
  }
};

template <int Tokens>
struct TokenRows {
  const std::byte* at[Tokens];

  MOEMESH_INLINE explicit TokenRows(const Tile& tile) {
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      at[token] = tile.tokens[token] + tile.token_offset;
    }
  }
};

/// Times `step` on enough independent chains to hide its latency.
template <class S, class V, class Step>
MOEMESH_INLINE int64_t spin_chains(int64_t rounds, uint32_t operand, std::byte* sums,
                                   int operations_per_lane, Step step) {
  constexpr int kChains = 12;
  V chains[kChains];
  volatile uint32_t opaque = operand;
  MOEMESH_UNROLL
  for (auto& chain : chains) chain = as<V>(splat<typename S::Words>(+opaque));
  const V factor = as<V>(splat<typename S::Words>(+opaque));
  for (int64_t round = 0; round < rounds; ++round) {
    MOEMESH_UNROLL
    for (auto& chain : chains) chain = step(chain, factor);
  }
  static_assert(sizeof chains <= kMostSpinBytes);
  MOEMESH_UNROLL
  for (int chain = 0; chain < kChains; ++chain) store(sums + chain * sizeof(V), chains[chain]);
  return rounds * kChains * S::kLanes * operations_per_lane;
}

}  // namespace moemesh::cpu
