#pragma once

#include "cpu/gemm/kernels/common/int8_tiles.h"

namespace moemesh::cpu {

/// One token's time is mostly decoding and waiting for memory. So units that share bytes are summed
/// side by side, which reads each word once and at an even pace. The bits are those of Int8Tiles.
template <class S, class Decoder>
struct OneTokenTile {
  using Steps = Int8Tiles<S, Decoder>;
  using Input = typename Steps::Input;
  static constexpr int kUnits = Decoder::kUnitsSharingBytes;
  static constexpr unsigned kRuns = Steps::kUnits / kUnits;
  static constexpr int kVectors = kUnits == 2 ? S::int8_vectors(1, false) : 2;
  using Sums = TileSums<S, 1, kVectors>;
  static_assert(Steps::kGroupsPerUnit == 1 && kInt16Sums<S, Decoder>);

  static void run(const Tile& tile) {
    const PanelPiece piece = tile.weights;
    const auto* inputs = reinterpret_cast<const Input*>(TokenRows<1>(tile).at[0]);
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * piece.depth / 4 / kUnits);
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t block = 0; block < piece.depth / Decoder::kValues; ++block) {
        Columns<S> columns[kVectors];
        BlockScales<S, Decoder> scales[kVectors];
        MOEMESH_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = columns_of<S, Decoder>(piece, block, first_row + v * S::kLanes);
          scales[v].read_centred(columns[v]);
        }
        MOEMESH_UNROLL_TWICE
        for (unsigned run = 0; run < kRuns; ++run) {
          add_units(sums, columns, scales, inputs + block * Steps::kUnits, run % kRuns * kUnits,
                    prefetcher);
        }
      }
      sums.write(tile, first_row);
    }
  }

  MOEMESH_INLINE static void add_units(Sums& sums, const Columns<S>* columns,
                                       const BlockScales<S, Decoder>* scales, const Input* inputs,
                                       int first, Prefetcher<S>& prefetcher) {
    typename S::Words dots[kVectors][kUnits];
    MOEMESH_UNROLL
    for (int index = 0; index < kVectors * kUnits; ++index) {
      dots[index / kUnits][index % kUnits] = Steps::first_dot(inputs[first + index % kUnits], 0);
    }
    MOEMESH_NO_UNROLL
    for (int quad = 0; quad < 8; ++quad) {
      prefetcher.step();
      MOEMESH_UNROLL
      for (int index = 0; index < kVectors * kUnits; ++index) {
        const int unit = first + index % kUnits;
        auto& dot = dots[index / kUnits][index % kUnits];
        dot = S::dot_pairs(dot, Decoder::codes(columns[index / kUnits], unit, quad),
                           Steps::quad_of(inputs[unit], quad));
      }
    }
    MOEMESH_UNROLL
    for (int index = 0; index < kVectors * kUnits; ++index) {
      const int v = index / kUnits;
      const int unit = first + index % kUnits;
      Steps::add_scaled(sums.at[0][v], dots[v][index % kUnits], columns[v], scales[v], inputs[unit],
                        unit, 0);
    }
  }
};

/// The tiles that decode a format in registers.
template <class S, class Decoder>
struct DirectTiles {
  template <int Tokens>
  static void run(const Tile& tile) {
    if constexpr (Tokens == 1 && Decoder::kUnitsSharingBytes > 1 && kInt16Sums<S, Decoder>) {
      OneTokenTile<S, Decoder>::run(tile);
    } else {
      Int8Tiles<S, Decoder>::template run<Tokens>(tile);
    }
  }
};

}  // namespace moemesh::cpu
