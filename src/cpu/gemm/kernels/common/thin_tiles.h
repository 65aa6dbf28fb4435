#pragma once

#include "cpu/gemm/kernels/common/int8_tiles.h"
#include "cpu/gemm/kernels/common/stored_columns.h"

// The time of a token or two is mostly decoding and waiting for memory. So units that share bytes
// are summed side by side, which reads each word once. The bits are those of Int8Tiles.
namespace moemesh::cpu {

/// The sums of so many vectors of rows.
template <class S, class Decoder, int Tokens, int Vectors>
struct ThinTileSteps {
  using Steps = Int8Tiles<S, Decoder>;
  using Input = typename Steps::Input;
  using Sums = TileSums<S, Tokens, Vectors>;
  static constexpr int kRun = Decoder::kUnitsSharingBytes;
  static constexpr int kParts = Steps::kGroupsPerUnit;
  static constexpr int kStepsOfBlock = Steps::kUnits / kRun * 4;
  static constexpr int kBurstsOfBytes = (Decoder::kRowBytes * Sums::kRows - 1) / kBurstBytes + 1;
  static constexpr int kBursts = kBurstsOfBytes < kStepsOfBlock ? kBurstsOfBytes : kStepsOfBlock;

  /// For `rows` rows, of which columns_at(block, row) gives one vector.
  template <class ColumnsAt>
  MOEMESH_INLINE static void run(const Tile& tile, int rows, ColumnsAt columns_at) {
    const TokenRows<Tokens> tokens(tile);
    const int64_t blocks = tile.weights.depth / Decoder::kValues;
    Prefetcher<S> prefetcher(tile.prefetch, rows / Sums::kRows * blocks * kBursts);
    MOEMESH_NO_UNROLL
    for (int first_row = 0; first_row < rows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t block = 0; block < blocks; ++block) {
        Columns<S> columns[Vectors];
        BlockScales<S, Decoder> scales[Vectors];
        MOEMESH_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          columns[v] = columns_at(block, first_row + v * S::kLanes);
          scales[v].read_centred(columns[v]);
        }
        MOEMESH_UNROLL
        for (int first = 0; first < Steps::kUnits; first += kRun) {
          add_units(sums, columns, scales, tokens, block, first, prefetcher);
        }
      }
      sums.write(tile, first_row);
    }
  }

  MOEMESH_INLINE static void add_units(Sums& sums, const Columns<S>* columns,
                                       const BlockScales<S, Decoder>* scales,
                                       const TokenRows<Tokens>& tokens, int64_t block, int first,
                                       Prefetcher<S>& prefetcher) {
    const Input* inputs[kRun][Tokens];
    typename S::Words dots[kRun * kParts][Tokens][Vectors];
    MOEMESH_UNROLL
    for (int index = 0; index < kRun * kParts * Tokens; ++index) {
      const int group = index / Tokens;
      const int token = index % Tokens;
      const Input*& input = inputs[group / kParts][token];
      input = reinterpret_cast<const Input*>(tokens.at[token]) + block * Steps::kUnits + first +
              group / kParts;
      MOEMESH_UNROLL
      for (auto& dot : dots[group][token]) dot = Steps::first_dot(*input, group % kParts);
    }
    MOEMESH_UNROLL
    for (int quad = 0; quad < 8; quad += 2) {
      if ((first / kRun * 4 + quad / 2) * kBursts % kStepsOfBlock < kBursts) prefetcher.step();
      MOEMESH_UNROLL
      for (int index = 0; index < 2 * kRun; ++index) {
        const int unit = index % kRun;
        auto& dot = dots[unit * kParts + quad / Steps::kQuadsPerGroup];
        if constexpr (kMovesSigns<S, Decoder>) {
          if (index < kRun) Steps::add_two_quads(dot, columns, inputs[unit], first + unit, quad);
        } else {
          Steps::add_quad(dot, columns, inputs[unit], first + unit, quad + index / kRun);
        }
      }
    }
    MOEMESH_UNROLL
    for (int group = 0; group < kRun * kParts; ++group) {
      const int unit = group / kParts;
      MOEMESH_UNROLL
      for (int index = 0; index < Tokens * Vectors; ++index) {
        const int token = index / Vectors;
        const int v = index % Vectors;
        Steps::add_scaled(sums.at[token][v], dots[group][token][v], columns[v], scales[v],
                          *inputs[unit][token], first + unit, group % kParts);
      }
    }
  }
};

/// The tiles that decode a format's panels in registers.
template <class S, class Decoder>
struct DirectTiles {
  template <int Tokens>
  static void run(const Tile& tile) {
    if constexpr (Tokens == 1 && Decoder::kUnitsSharingBytes > 1 && kInt16Sums<S, Decoder>) {
      ThinTileSteps<S, Decoder, 1, Decoder::kOneTokenVectors>::run(
          tile, kPanelRows, [piece = tile.weights](int64_t block, int row) MOEMESH_INLINE_LAMBDA {
            return columns_of<S, Decoder>(piece, block, row);
          });
    } else {
      Int8Tiles<S, Decoder>::template run<Tokens>(tile);
    }
  }
};

/// The tile for S::kLanes rows as they are stored, of which a copy would be read only once.
template <class Set, class PanelDecoder>
struct StoredRowTile {
  using S = StoredSetFor<Set, PanelDecoder>;
  using Decoder = typename DecoderFor<PanelDecoder, S>::Type;

  template <int Tokens>
  static void run(const Tile& tile) {
    ThinTileSteps<S, Decoder, Tokens, 1>::run(
        tile, S::kLanes, [piece = tile.weights](int64_t block, int) MOEMESH_INLINE_LAMBDA {
          return Columns<S>{piece.blocks + block * Decoder::kRowBytes, piece.row_stride};
        });
  }
};

}  // namespace moemesh::cpu
