#pragma once

#include "cpu/gemm/kernels/common/columns.h"
#include "cpu/gemm/kernels/common/tile_sums.h"

// Products with bfloat16 activations, for instruction sets that multiply pairs of neighbours in
// S::dot_bfloat16. FP8 codes are exact as bfloat16, which S::fp8_to_bfloat16 makes of them.
namespace moemesh::cpu {

template <class S, DType Format>
struct BFloat16Tiles {
  using Floats = typename S::Floats;
  using Words = typename S::Words;
  using Block = BlockOf<Format>;

  MOEMESH_INLINE static Words pairs(Columns<S> columns, int k) {
    if constexpr (Format == DType::BFloat16) return columns.word(2 * k);
    if constexpr (Format == DType::FP8_E4M3) return S::fp8_to_bfloat16(columns.template at<2>(k));
  }

  template <int Tokens, int Vectors>
  MOEMESH_INLINE static void add_unit(Floats (&sums)[Tokens][Vectors], Columns<S> columns,
                                      const TokenRows<Tokens>& tokens, int64_t unit,
                                      Prefetcher<S>& prefetcher) {
    MOEMESH_UNROLL
    for (int k = 0; k < kDepthUnit; k += 2) {
      if (k % 16 == 0) prefetcher.step();
      Words weights[Vectors];
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        columns.vector = v;
        weights[v] = pairs(columns, k);
      }
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const auto pair =
            splat<Words>(load<uint32_t>(tokens.at[token] + 2 * (unit * kDepthUnit + k)));
        MOEMESH_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[token][v] = S::dot_bfloat16(sums[token][v], weights[v], pair);
      }
    }
  }

  template <int Tokens>
  static void run(const Tile& tile) {
    constexpr int kVectors = S::float_vectors(Tokens);
    using Sums = TileSums<S, Tokens, kVectors>;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * piece.depth / 16);
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t unit = 0; unit < piece.depth / kDepthUnit; ++unit) {
        auto columns = columns_of<S, Block>(piece, unit, first_row);
        if constexpr (Block::kScalesApart) {
          Floats unscaled[Tokens][kVectors] = {};
          add_unit(unscaled, columns, tokens, unit, prefetcher);
          MOEMESH_UNROLL
          for (int index = 0; index < Tokens * kVectors; ++index) {
            columns.vector = index % kVectors;
            Floats& sum = sums.at[index / kVectors][columns.vector];
            sum = S::fma(unscaled[index / kVectors][columns.vector], columns.scale_apart(), sum);
          }
        } else {
          add_unit(sums.at, columns, tokens, unit, prefetcher);
        }
      }
      sums.write(tile, first_row);
    }
  }
};

template <class S>
int64_t spin_bfloat16(int64_t rounds, uint32_t operand, std::byte* out) {
  using Floats = typename S::Floats;
  return spin_chains<S, Floats>(rounds, operand, out, 4, [](Floats sum, Floats factor) {
    return S::dot_bfloat16(sum, as<typename S::Words>(factor), as<typename S::Words>(factor));
  });
}

}  // namespace moemesh::cpu
