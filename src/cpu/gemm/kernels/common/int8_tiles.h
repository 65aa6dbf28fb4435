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

/// Full bytes pass their signs to the activations, which leaves room for two quads in int16.
template <class S, class Decoder>
inline constexpr bool kMovesSigns =
    S::kByteDot == ByteDot::Int16Pairs&& Decoder::kRange == CodeRange::FullBytes;

template <class S, class Decoder>
constexpr LaneSharing lane_sharing() {
  if (kMovesSigns<S, Decoder>) return LaneSharing::TwoQuads;
  const bool overflows = Decoder::kJoinsHalves && Decoder::kZero * 16 * 127 > INT16_MAX;
  return overflows ? LaneSharing::Halves : LaneSharing::Unlimited;
}

/// Whether sums start from the activations' bias. Skipping that saves a step only in sets without a
/// sum of quads.
template <class S, class Decoder>
inline constexpr bool kStartsFromBias =
    S::kByteDot != ByteDot::Int16Pairs || Decoder::kZero != 0 || requires {
  requires Decoder::kHasBias;
};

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

template <class S>
MOEMESH_INLINE typename S::Words add_signed_products(typename S::Words sums,
                                                     const typename S::Words (&codes)[2],
                                                     const typename S::Words (&activations)[2]) {
  const auto first = S::dot_signed_pairs(typename S::Words{}, codes[0], activations[0]);
  return S::settled(sums + S::add_pairs(S::dot_signed_pairs(first, codes[1], activations[1])));
}

template <class S, class Decoder>
struct Int8Tiles {
  using Floats = typename S::Floats;
  using Words = typename S::Words;
  using Input = Int8BlockFor<Decoder>;
  static constexpr int kUnits = Decoder::kValues / kDepthUnit;
  static constexpr int kGroupsPerUnit = kDepthUnit / Decoder::kGroup;
  static constexpr int kQuadsPerGroup = Decoder::kGroup / 4;

  /// A thin tile takes in weights so fast that one step for each group would be several bursts.
  static constexpr int prefetches_per_group(int tokens, int vectors) {
    const int bytes = Decoder::kRowBytes * Decoder::kGroup / Decoder::kValues * vectors * S::kLanes;
    const int bursts = (bytes - 1) / kBurstBytes + 1;
    return tokens > 2 ? 1 : bursts < kQuadsPerGroup ? bursts : kQuadsPerGroup;
  }

  template <int Tokens>
  static void run(const Tile& tile) {
    constexpr int kVectors = S::int8_vectors(Tokens, kMovesSigns<S, Decoder>);
    using Sums = TileSums<S, Tokens, kVectors>;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    const int64_t blocks = piece.depth / Decoder::kValues;
    Prefetcher<S> prefetcher(tile.prefetch, Sums::kPasses * blocks * kUnits * kGroupsPerUnit *
                                                prefetches_per_group(Tokens, kVectors));
    for (int first_row = 0; first_row < kPanelRows; first_row += Sums::kRows) {
      Sums sums(tile, first_row);
      for (int64_t block = 0; block < blocks; ++block) {
        Columns<S> columns[kVectors];
        BlockScales<S, Decoder> scales[kVectors];
        MOEMESH_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = columns_of<S, Decoder>(piece, block, first_row + v * S::kLanes);
          if constexpr (kUnits > 1) scales[v].read_centred(columns[v]);
        }
        MOEMESH_NO_UNROLL
        for (int unit = 0; unit < kUnits; ++unit) {
          const Input* inputs[Tokens];
          MOEMESH_UNROLL
          for (int token = 0; token < Tokens; ++token) {
            inputs[token] =
                reinterpret_cast<const Input*>(tokens.at[token]) + block * kUnits + unit;
          }
          MOEMESH_UNROLL
          for (int part = 0; part < kGroupsPerUnit; ++part) {
            add_group(sums, columns, scales, inputs, unit, part, prefetcher);
          }
        }
      }
      sums.write(tile, first_row);
    }
  }

  MOEMESH_INLINE static Words first_dot(const Input& input, int part) {
    return splat<Words>(kStartsFromBias<S, Decoder> ? static_cast<uint32_t>(input.bias[part]) : 0);
  }

  MOEMESH_INLINE static Words quad_of(const Input& input, int quad) {
    return splat<Words>(load<uint32_t>(input.codes + 4 * quad));
  }

  template <int Tokens, int Vectors>
  MOEMESH_INLINE static void add_quad(Words (&dots)[Tokens][Vectors], const Columns<S>* columns,
                                      const Input* const* inputs, int unit, int quad) {
    Words codes[Vectors];
    MOEMESH_UNROLL
    for (int v = 0; v < Vectors; ++v) codes[v] = Decoder::codes(columns[v], unit, quad);
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const Words values = quad_of(*inputs[token], quad);
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        dots[token][v] = add_products<S, kSummedAs<S, Decoder>>(dots[token][v], codes[v], values);
      }
    }
  }

  template <int Tokens, int Vectors>
  MOEMESH_INLINE static void add_two_quads(Words (&dots)[Tokens][Vectors],
                                           const Columns<S>* columns, const Input* const* inputs,
                                           int unit, int quad) {
    MOEMESH_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Words codes[] = {Decoder::codes(columns[v], unit, quad),
                             Decoder::codes(columns[v], unit, quad + 1)};
      MOEMESH_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        dots[token][v] = add_signed_products<S>(
            dots[token][v], codes,
            {quad_of(*inputs[token], quad), quad_of(*inputs[token], quad + 1)});
      }
    }
  }

  MOEMESH_INLINE static void add_scaled(Floats& sum, Words dot, Columns<S> columns,
                                        const BlockScales<S, Decoder>& scales, const Input& input,
                                        int unit, int part) {
    if constexpr (Decoder::kJoinsHalves) {
      dot = S::add_pairs(dot, Decoder::multipliers(columns, unit));
    } else if constexpr (kInt16Sums<S, Decoder>) {
      dot = S::add_pairs(dot);
    }
    const int group = unit * kGroupsPerUnit + part;
    if constexpr (Decoder::kJoinsHalves && Decoder::kHasOffset) {
      const Words below = S::add_pairs(splat<Words>(static_cast<uint32_t>(input.bias[1])),
                                       Decoder::minimums(columns, unit));
      const Floats whole = S::fma(to_floats<S>(dot), scales.scale[group],
                                  to_floats<S>(below) * scales.offset[group]);
      sum = S::fma(whole, splat<Floats>(input.scale), sum);
    } else {
      sum = S::fma(to_floats<S>(dot), scales.scale[group] * input.scale, sum);
      if constexpr (Decoder::kHasOffset) {
        sum = S::fma(scales.offset[group], splat<Floats>(input.sum[part]), sum);
      }
    }
  }

  template <int Tokens, int Vectors>
  MOEMESH_INLINE static void add_group(TileSums<S, Tokens, Vectors>& sums,
                                       const Columns<S>* columns, BlockScales<S, Decoder>* scales,
                                       const Input* const* inputs, int unit, int part,
                                       Prefetcher<S>& prefetcher) {
    constexpr int kPrefetches = prefetches_per_group(Tokens, Vectors);
    prefetcher.step();
    Words dots[Tokens][Vectors];
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      MOEMESH_UNROLL
      for (Words& dot : dots[token]) dot = first_dot(*inputs[token], part);
    }
    MOEMESH_UNROLL
    for (int step = 0; step < kQuadsPerGroup; ++step) {
      if (step > 0 && step * kPrefetches % kQuadsPerGroup < kPrefetches) prefetcher.step();
      if constexpr (kMovesSigns<S, Decoder>) {
        if (step % 2 == 0) add_two_quads(dots, columns, inputs, unit, step);
      } else {
        // Reading in the order of the addresses keeps the hardware's prefetcher on the stream.
        const int quad =
            Decoder::kSharedBytes ? step / 2 + step % 2 * 4 : part * kQuadsPerGroup + step;
        add_quad(dots, columns, inputs, unit, quad);
      }
    }
    // Read any sooner, these would take registers from the loop above.
    MOEMESH_UNROLL
    for (int v = 0; kUnits == 1 && v < Vectors; ++v) scales[v].read_centred(columns[v]);
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      MOEMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        add_scaled(sums.at[token][v], dots[token][v], columns[v], scales[v], *inputs[token], unit,
                   part);
      }
    }
  }
};

template <class S, class Decoder>
using WidenedFrom = WidenedDecoder<S, Decoder::kGroup, Decoder::kHasOffset, kSummedAs<S, Decoder>,
                                   kStartsFromBias<S, Decoder>, Decoder::kJoinsHalves>;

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

/// A block whose units share bytes is cheapest to decode a quad at a time, across all its units:
/// each word is then read once, and every shift is a constant.
template <class Decoder>
inline constexpr bool kDecodesAcrossUnits = Decoder::kValues > kDepthUnit&& Decoder::kUnrollsUnits;

/// `Centre` is taken from each code, for tiles that need no bias.
template <class S, class Decoder, int Centre = 0>
void widen_codes(const PanelPiece& piece, std::byte* widened, PrefetchShare prefetch) {
  using Widened = WidenedFrom<S, Decoder>;
  constexpr int kUnits = Decoder::kValues / kDepthUnit;
  constexpr int kGroupsPerUnit = kDepthUnit / Decoder::kGroup;
  const PanelPiece source = piece;
  constexpr int kStepValues = kDecodesAcrossUnits<Decoder> ? kDepthUnit : Decoder::kValues;
  Prefetcher<S> prefetcher(prefetch, source.depth / kStepValues * (kPanelRows / S::kLanes));
  for (int64_t block = 0; block < source.depth / Decoder::kValues; ++block) {
    MOEMESH_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      const auto columns = columns_of<S, Decoder>(source, block, row);
      const auto unit_at = [&](int unit) MOEMESH_INLINE_LAMBDA {
        return widened + (block * kUnits + unit) * Widened::kRowBytes * kPanelRows + 4 * row;
      };
      const auto write = [&](int unit, int quad, typename S::Words codes) MOEMESH_INLINE_LAMBDA {
        store(unit_at(unit) + 4 * quad * kPanelRows,
              as<typename S::Bytes>(codes) - uint8_t{Centre});
      };
      if constexpr (kDecodesAcrossUnits<Decoder>) {
        MOEMESH_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
          if (quad < kUnits) prefetcher.step();
          typename S::Words codes[kUnits];
          for_each_unit<Decoder>([&](int unit) MOEMESH_INLINE_LAMBDA {
            codes[unit] = Decoder::codes(columns, unit, quad);
          });
          for_each_unit<Decoder>([&](int unit)
                                     MOEMESH_INLINE_LAMBDA { write(unit, quad, codes[unit]); });
        }
      } else {
        prefetcher.step();
      }
      BlockScales<S, Decoder> scales;
      scales.read_centred(columns);
      const UnitReader<S, Decoder> reader{columns};
      for_each_unit<Decoder>([&](int unit) MOEMESH_INLINE_LAMBDA {
        if constexpr (!kDecodesAcrossUnits<Decoder>) {
          typename S::Words codes[8];
          reader.read(unit, codes);
          MOEMESH_UNROLL
          for (int quad = 0; quad < 8; ++quad) write(unit, quad, codes[quad]);
        }
        std::byte* out = unit_at(unit);
        MOEMESH_UNROLL
        for (int part = 0; part < kGroupsPerUnit; ++part) {
          const int group = unit * kGroupsPerUnit + part;
          store(out + (32 + 4 * part) * kPanelRows, scales.scale[group]);
          if constexpr (Decoder::kHasOffset) {
            store(out + (Widened::kOffsetAt + 4 * part) * kPanelRows, scales.offset[group]);
          }
        }
        if constexpr (Decoder::kJoinsHalves) {
          store(out + Widened::kMultipliersAt * kPanelRows, Decoder::multipliers(columns, unit));
        }
        if constexpr (Decoder::kJoinsHalves && Decoder::kHasOffset) {
          store(out + (Widened::kMultipliersAt + 4) * kPanelRows, Decoder::minimums(columns, unit));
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
      const UnitReader<S, Decoder> reader{columns};
      typename S::Words unit[8] = {};
      for (int first = 0; first < Decoder::kValues; first += 4) {
        prefetcher.step();
        if (first % kDepthUnit == 0) reader.read(first / kDepthUnit, unit);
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
  if constexpr (S::kByteDot == ByteDot::Int16Pairs && Range == CodeRange::FullBytes) {
    return spin_chains<S, Words>(rounds, operand, out, 16, [](Words sums, Words factor) {
      return add_signed_products<S>(sums, {factor, factor}, {sums, S::settled(sums)});
    });
  } else {
    return spin_chains<S, Words>(rounds, operand, out, 8, [](Words sums, Words factor) {
      return add_products<S, Range>(sums, factor, sums);
    });
  }
}

}  // namespace moemesh::cpu
