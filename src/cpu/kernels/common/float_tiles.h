#pragma once

#include "cpu/kernels/common/columns.h"
#include "cpu/kernels/common/float_decoders.h"
#include "cpu/kernels/common/tile_sums.h"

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
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * piece.depth / kStep);
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t first = 0; first < piece.depth; first += kStep) {
        prefetcher.step();
        // Columns of single values run on from block to block; only the scales change.
        auto columns = columns_of<S, Decoder>(piece, first / kDepthUnit, first_row);
        columns.block = piece.blocks;
        MOEMESH_UNROLL
        for (int k = 0; k < kStep; ++k) {
          const auto weights = [&](int v) __attribute__((always_inline)) {
            columns.first_row = first_row + v * S::kLanes;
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
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      auto columns = columns_of<S, Decoder>(source, first / kDepthUnit, row);
      columns.block = source.blocks;
      MOEMESH_UNROLL
      for (int k = 0; k < 8; ++k) {
        store(widened + 4 * ((first + k) * kPanelRows + row), Decoder::value(columns, first, k));
      }
    }
  }
}

template <class S>
int64_t spin_float(int64_t rounds) {
  using Floats = typename S::Floats;
  return spin_chains<S, Floats>(rounds, 2,
                                [](Floats sum, Floats factor) { return S::fma(sum, factor, sum); });
}

/// For instruction sets with S::dot_bfloat16, which multiplies pairs of neighbours.
template <class S>
struct BFloat16Tiles {
  template <int Tokens>
  static void run(const Tile& tile) {
    using Words = typename S::Words;
    constexpr int kVectors = S::float_vectors(Tokens);
    constexpr int kStep = 16;
    using Sums = TileSums<S, Tokens, kVectors>;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * piece.depth / kStep);
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t first = 0; first < piece.depth; first += kStep) {
        prefetcher.step();
        MOEMESH_UNROLL
        for (int k = 0; k < kStep; k += 2) {
          Words weights[kVectors];
          MOEMESH_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            weights[v] =
                Columns<S>{piece.blocks, nullptr, first_row + v * S::kLanes}.word(2 * (first + k));
          }
          MOEMESH_UNROLL
          for (int token = 0; token < Tokens; ++token) {
            const auto pair = splat<Words>(load<uint32_t>(tokens.at[token] + 2 * (first + k)));
            MOEMESH_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              sums.at[token][v] = S::dot_bfloat16(sums.at[token][v], weights[v], pair);
            }
          }
        }
      }
      sums.write(tile, first_row);
    }
  }
};

template <class S>
int64_t spin_bfloat16(int64_t rounds) {
  using Floats = typename S::Floats;
  return spin_chains<S, Floats>(rounds, 4, [](Floats sum, Floats factor) {
    return S::dot_bfloat16(sum, as<typename S::Words>(factor), as<typename S::Words>(factor));
  });
}

}  // namespace moemesh::cpu
