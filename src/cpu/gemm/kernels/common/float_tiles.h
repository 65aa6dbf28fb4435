#pragma once

#include "cpu/gemm/kernels/common/columns.h"
#include "cpu/gemm/kernels/common/float_decoders.h"
#include "cpu/gemm/kernels/common/tile_sums.h"

// Products with float activations. Each activation is broadcast against a column of the panel, so
// every lane sums one output and no sum across lanes is needed.
namespace moemesh::cpu {

template <class S>
void prepare_float32(const float* values, int64_t count, std::byte* prepared) {
  for (int64_t index = 0; index < count; index += S::kLanes) {
    store(prepared + 4 * index, load<typename S::Floats>(values + index));
  }
}

template <class S, class Decoder>
struct FloatTiles {
  template <int Tokens>
  static void run(const Tile& tile) {
    using Floats = typename S::Floats;
    constexpr int kVectors = S::float_vectors(Tokens);
    constexpr int kStep = 8;
    using Sums = TileSums<S, Tokens, kVectors>;
    // A thin tile takes in weights so fast that one step for kStep columns would be several bursts.
    constexpr int kPrefetches = Tokens <= 2 ? 2 : 1;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * kPrefetches * piece.depth / kStep);
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t first = 0; first < piece.depth; first += kStep) {
        // Columns of single values run on from block to block; only the scales change.
        auto columns = columns_of<S, Decoder>(piece, first / kDepthUnit, first_row);
        columns.block = piece.blocks;
        MOEMESH_UNROLL
        for (int k = 0; k < kStep; ++k) {
          if (k % (kStep / kPrefetches) == 0) prefetcher.step();
          const auto weights = [&](int v) __attribute__((always_inline)) {
            columns.vector = v;
            return Decoder::value(columns, first, k);
          };
          const auto value = [&](int token) __attribute__((always_inline)) {
            return splat<Floats>(load<float>(tokens.at[token] + 4 * (first + k)));
          };
          // The shorter side waits in registers while the other passes by.
          constexpr bool kByToken = Tokens >= kVectors;
          MOEMESH_UNROLL
          for (int outer = 0; outer < (kByToken ? Tokens : kVectors); ++outer) {
            MOEMESH_UNROLL
            for (int inner = 0; inner < (kByToken ? kVectors : Tokens); ++inner) {
              const int token = kByToken ? outer : inner;
              const int v = kByToken ? inner : outer;
              sums.at[token][v] = S::fma(weights(v), value(token), sums.at[token][v]);
            }
          }
        }
      }
      sums.write(tile, first_row);
    }
  }
};

template <class S, class Decoder>
void widen_values(const PanelPiece& piece, std::byte* widened, PrefetchShare prefetch) {
  const PanelPiece source = piece;
  Prefetcher<S> prefetcher(prefetch, source.depth / 8);
  for (int64_t first = 0; first < source.depth; first += 8) {
    prefetcher.step();
    for (int row = 0; row < kPanelRows; row += 2 * S::kLanes) {
      auto columns = columns_of<S, Decoder>(source, first / kDepthUnit, row);
      columns.block = source.blocks;
      MOEMESH_UNROLL
      for (int step = 0; step < 16; ++step) {
        const int k = step / 2;
        columns.vector = step % 2;
        store(widened + 4 * ((first + k) * kPanelRows + row + columns.vector * S::kLanes),
              Decoder::value(columns, first, k));
      }
    }
  }
}

template <class S>
int64_t spin_float(int64_t rounds, uint32_t operand, std::byte* out) {
  using Floats = typename S::Floats;
  return spin_chains<S, Floats>(rounds, operand, out, 2,
                                [](Floats sum, Floats factor) { return S::fma(sum, factor, sum); });
}

}  // namespace moemesh::cpu
