#pragma once

#include "cpu/gemm/kernels/common/code_decoders.h"
#include "cpu/gemm/kernels/common/int8_activations.h"
#include "cpu/gemm/kernels/common/tile_sums.h"

// Products of integer codes with int8 activations: exact within a group, then scaled in float32.
namespace moemesh::cpu {

/// How a format's products are summed. Narrow ones stay in int16 lanes. Those sums may wrap on the
/// way, but they start from the bias, and the centred total always fits: 16 * 16 * 127 or
/// 8 * 32 * 127. A set that sums quads at once treats all codes alike.
template <class S, class Decoder>
inline constexpr CodeRange kSummedAs =
    S::kByteDot == ByteDot::Int16Pairs ? Decoder::kRange : CodeRange::FullBytes;
template <class S, class Decoder>
inline constexpr bool kInt16Sums = kSummedAs<S, Decoder> == CodeRange::Narrow;

template <class S, class Decoder>
struct BlockScales {
  static constexpr int kGroups = Decoder::kValues / Decoder::kGroup;
  typename S::Floats scale[kGroups];
  typename S::Floats offset[Decoder::kHasOffset ? kGroups : 1];

  /// For codes less kZero, which is how the integer products see them.
  MOEMESH_INLINE void read_centred(Columns<S> columns) {
    Decoder::scales(columns, scale, offset);
    if constexpr (Decoder::kHasOffset && Decoder::kZero != 0) {
      MOEMESH_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        offset[group] += scale[group] * float{Decoder::kZero};
      }
    }
  }
};

template <class S, CodeRange Range>
MOEMESH_INLINE typename S::Words add_products(typename S::Words sums, typename S::Words codes,
                                              typename S::Words activations) {
  if constexpr (Range == CodeRange::Narrow) {
    return S::dot_pairs(sums, codes, activations);
  } else if constexpr (Range == CodeRange::SevenBits) {
    return S::settled(sums + S::add_pairs(S::dot_pairs(typename S::Words{}, codes, activations)));
  } else {
    return S::dot_quads(sums, codes, activations);
  }
}

template <class S, class Decoder>
struct Int8Tiles {
  using Floats = typename S::Floats;
  using Words = typename S::Words;
  using Input = Int8BlockFor<Decoder>;
  static constexpr int kUnits = Decoder::kValues / kDepthUnit;
  static constexpr int kGroupsPerUnit = kDepthUnit / Decoder::kGroup;
  static constexpr int kQuadsPerGroup = Decoder::kGroup / 4;

  template <int Tokens>
  static void run(const Tile& tile) {
    constexpr int kVectors = S::int8_vectors(Tokens);
    using Sums = TileSums<S, Tokens, kVectors>;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * piece.depth / kDepthUnit);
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
        MOEMESH_NO_UNROLL
        for (int unit = 0; unit < kUnits; ++unit) {
          prefetcher.step();
          const Input* inputs[Tokens];
          MOEMESH_UNROLL
          for (int token = 0; token < Tokens; ++token) {
            inputs[token] =
                reinterpret_cast<const Input*>(tokens.at[token]) + block * kUnits + unit;
          }
          MOEMESH_UNROLL
          for (int part = 0; part < kGroupsPerUnit; ++part) {
            add_group(sums, columns, scales, inputs, unit, part);
          }
        }
      }
      sums.write(tile, first_row);
    }
  }

  template <int Tokens, int Vectors>
  MOEMESH_INLINE static void add_group(TileSums<S, Tokens, Vectors>& sums,
                                       const Columns<S>* columns,
                                       const BlockScales<S, Decoder>* scales,
                                       const Input* const* inputs, int unit, int part) {
    Words dots[Tokens][Vectors];
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const auto bias = splat<Words>(static_cast<uint32_t>(inputs[token]->bias[part]));
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) dots[token][v] = bias;
    }
    MOEMESH_UNROLL
    for (int step = 0; step < kQuadsPerGroup; ++step) {
      // Reading in the order of the addresses keeps the hardware's prefetcher on the stream.
      const int quad =
          Decoder::kSharedBytes ? step / 2 + step % 2 * 4 : part * kQuadsPerGroup + step;
      Words codes[Vectors];
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = Decoder::codes(columns[v], unit, quad);
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        const auto values = splat<Words>(load<uint32_t>(inputs[token]->codes + 4 * quad));
        MOEMESH_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          dots[token][v] = add_products<S, kSummedAs<S, Decoder>>(dots[token][v], codes[v], values);
        }
      }
    }
    const int group = unit * kGroupsPerUnit + part;
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Words dot = dots[token][v];
        if constexpr (kInt16Sums<S, Decoder>) dot = S::add_pairs(dot);
        Floats& sum = sums.at[token][v];
        sum = S::fma(to_floats<S>(dot), scales[v].scale[group] * inputs[token]->scale, sum);
        if constexpr (Decoder::kHasOffset) {
          sum = S::fma(scales[v].offset[group], splat<Floats>(inputs[token]->sum[part]), sum);
        }
      }
    }
  }
};

template <class S, class Decoder>
using WidenedFrom = WidenedDecoder<S, Decoder::kGroup, Decoder::kHasOffset, kSummedAs<S, Decoder>>;

/// Calls visit(unit) for a block's units. Unrolling pays only where it turns shifts into constants.
template <class Decoder, class Visit>
MOEMESH_INLINE void for_each_unit(Visit visit) {
  constexpr int kUnits = Decoder::kValues / kDepthUnit;
  if constexpr (Decoder::kUnrollsUnits) {
    MOEMESH_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) visit(unit);
  } else {
    MOEMESH_NO_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) visit(unit);
  }
}

/// `Centre` is taken from each code, for tiles that need no bias.
template <class S, class Decoder, int Centre = 0>
void widen_codes(const PanelPiece& piece, std::byte* widened, PrefetchShare prefetch) {
  using Widened = WidenedFrom<S, Decoder>;
  constexpr int kUnits = Decoder::kValues / kDepthUnit;
  constexpr int kGroupsPerUnit = kDepthUnit / Decoder::kGroup;
  const PanelPiece source = piece;
  Prefetcher<S> prefetcher(prefetch, source.depth / Decoder::kValues * (kPanelRows / S::kLanes));
  for (int64_t block = 0; block < source.depth / Decoder::kValues; ++block) {
    MOEMESH_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      prefetcher.step();
      const auto columns = columns_of<S, Decoder>(source, block, row);
      BlockScales<S, Decoder> scales;
      scales.read_centred(columns);
      for_each_unit<Decoder>([&](int unit) MOEMESH_INLINE_LAMBDA {
        std::byte* out =
            widened + (block * kUnits + unit) * Widened::kRowBytes * kPanelRows + 4 * row;
        typename S::Words codes[8];
        decode_unit<S, Decoder>(columns, unit, codes);
        MOEMESH_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
          store(out + 4 * quad * kPanelRows, as<typename S::Bytes>(codes[quad]) - uint8_t{Centre});
        }
        MOEMESH_UNROLL
        for (int part = 0; part < kGroupsPerUnit; ++part) {
          const int group = unit * kGroupsPerUnit + part;
          store(out + (32 + 4 * part) * kPanelRows, scales.scale[group]);
          if constexpr (Decoder::kHasOffset) {
            store(out + (Widened::kOffsetAt + 4 * part) * kPanelRows, scales.offset[group]);
          }
        }
      });
    }
  }
}

/// The values themselves, rounded as the formats' definitions round them.
template <class S, class Decoder>
void codes_to_float(const PanelPiece& piece, std::byte* widened, PrefetchShare prefetch) {
  constexpr bool kSigned = Decoder::kRange == CodeRange::FullBytes && Decoder::kZero == 0;
  const PanelPiece source = piece;
  Prefetcher<S> prefetcher(prefetch, source.depth / 4 * (kPanelRows / S::kLanes));
  for (int64_t block = 0; block < source.depth / Decoder::kValues; ++block) {
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      const auto columns = columns_of<S, Decoder>(source, block, row);
      BlockScales<S, Decoder> scales;
      Decoder::scales(columns, scales.scale, scales.offset);
      std::byte* out = widened + 4 * (block * Decoder::kValues * kPanelRows + row);
      typename S::Words unit[8] = {};
      for (int first = 0; first < Decoder::kValues; first += 4) {
        prefetcher.step();
        if (first % kDepthUnit == 0) decode_unit<S, Decoder>(columns, first / kDepthUnit, unit);
        const auto codes = unit[first % kDepthUnit / 4];
        const int group = first / Decoder::kGroup;
        MOEMESH_UNROLL
        for (int index = 0; index < 4; ++index) {
          auto code = kSigned ? signed_byte<S>(codes, index) : unsigned_byte<S>(codes, index);
          if constexpr (!Decoder::kHasOffset) code -= uint32_t{Decoder::kZero};
          auto value = scales.scale[group] * to_floats<S>(code);
          if constexpr (Decoder::kHasOffset) value += scales.offset[group];
          store(out + 4 * column_of<Decoder>(first + index) * kPanelRows, value);
        }
      }
    }
  }
}

template <class S, CodeRange Range>
int64_t spin_int8(int64_t rounds, uint32_t operand, std::byte* out) {
  using Words = typename S::Words;
  return spin_chains<S, Words>(rounds, operand, out, 8, [](Words sums, Words factor) {
    return add_products<S, Range>(sums, factor, sums);
  });
}

}  // namespace moemesh::cpu
