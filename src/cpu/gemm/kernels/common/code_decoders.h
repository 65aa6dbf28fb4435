#pragma once

#include "cpu/gemm/kernels/common/columns.h"

// Formats of integer codes. A block is made of units of 32 values, and a unit of 8 quads.
//   codes(columns, unit, quad)       four neighbouring codes in the bytes of each lane
//   scales(columns, scale, offset)   one scale, and perhaps an offset, for each kGroup values
// A decoder whose quads share work has a Reader, which is like UnitReader, instead of codes().
// A value is scale * (code - kZero), or scale * code + offset. In the second case kZero only
// centres the codes, so that their sums fit int16.
namespace moemesh::cpu {

/// How large codes are, which decides how a set that multiplies bytes in pairs may sum them.
enum class CodeRange : uint8_t {
  Narrow,     // less kZero, within 512 / kGroup of 0
  SevenBits,  // from 0 to 127
  FullBytes,
};

template <class S, DType Type, Layout In = Layout::Packed>
struct CodeDecoder : BlockOf<Type, In> {
  static constexpr int kGroup = 32;
  static constexpr bool kCheap = true;        // a quad takes at most three operations to decode
  static constexpr bool kSharedBytes = true;  // quads q and q + 4 are nibbles of the same bytes
  static constexpr bool kHasOffset = false;
  static constexpr bool kJoinsHalves = false;  // see TwoScaleDecoder
  static constexpr CodeRange kRange = CodeRange::Narrow;
  // Each run of this many codes holds its even values, then its odd ones.
  static constexpr int kEvensFirst = 0;
  static constexpr bool kUnrollsUnits = true;
  static constexpr int kUnitsSharingBytes = 1;  // of their low bits
  static constexpr int kOneTokenVectors = 1;    // of rows at once, where they do
  // Each size of tile costs a second of building, so the rarer formats are widened sooner.
  static constexpr int kMostDirectTokens = kMostTileTokens;
  // Fields of 1 or 2 bytes before and after the block's 32-bit words.
  static constexpr int kHeadBytes = BlockOf<Type, In>::kRowBytes % 4;
  static constexpr int kTailBytes = 0;

  static constexpr uint32_t kLowNibbles = 0x0f0f0f0f;
  static constexpr int kFullByteZero = S::kByteDot == ByteDot::UnsignedBySigned ? 128 : 0;

  /// From 16 bytes whose low nibbles are the first 16 values and whose high ones are the rest.
  MOEMESH_INLINE static auto nibbles(Columns<S> columns, int64_t offset, int quad) {
    return (columns.word(offset + 4 * (quad % 4)) >> (4 * (quad / 4))) & kLowNibbles;
  }

  /// Moves bit `from` of each byte to bit `to`. The other bits are left to be masked.
  MOEMESH_INLINE static auto move_bit(typename S::Words bits, int from, int to) {
    if (__builtin_constant_p(from) == 0) return (bits >> from) << to;
    return from < to ? bits << (to - from) : bits >> (from - to);
  }

  /// The quad's bits of a 32-bit mask, each as 0 or `set` in its byte.
  MOEMESH_INLINE static auto spread_bits(typename S::Words mask, int quad, uint8_t set = 16) {
    using Bytes = typename S::Bytes;
    const auto source = S::repeat_quad(Vector<uint32_t, 4>{0, 0x04040404, 0x08080808, 0x0c0c0c0c});
    const auto copies = S::shuffle_bytes(mask, source + 0x01010101U * (quad / 2));
    const auto bit = as<Bytes>(splat<typename S::Words>(0x08040201U << (4 * (quad % 2))));
    return as<typename S::Words>((as<Bytes>(copies) & bit) == bit ? splat<Bytes>(set) : Bytes{});
  }

  /// Looks 4-bit indices up in a table of 16 levels, and adds Zero.
  template <int Zero>
  MOEMESH_INLINE static auto levels(Vector<int8_t, 16> table, typename S::Words indices) {
    const auto shifted = as<Vector<uint8_t, 16>>(table) + uint8_t{Zero};
    return S::shuffle_bytes(S::repeat_quad(as<Vector<uint32_t, 4>>(shifted)), indices);
  }
  MOEMESH_INLINE static auto iq4_levels(typename S::Words indices) {  // ggml's; see NOTICE
    return levels<kFullByteZero>(Vector<int8_t, 16>{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13,
                                                    25, 38, 53, 69, 89, 113},
                                 indices);
  }
  /// E2M1 values, doubled to make them integers.
  MOEMESH_INLINE static auto fp4_levels(typename S::Words indices) {
    return levels<12>(Vector<int8_t, 16>{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
                      indices);
  }
};

template <class S>
struct Q8_0Decoder : CodeDecoder<S, DType::Q8_0> {
  static constexpr bool kSharedBytes = false;
  static constexpr CodeRange kRange = CodeRange::FullBytes;
  static constexpr int kZero = Q8_0Decoder::kFullByteZero;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return columns.word(2 + 4 * quad) ^ (0x01010101U * kZero);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    *scale = columns.float16(0);
  }
};

template <class S>
struct Q4_0Decoder : CodeDecoder<S, DType::Q4_0> {
  static constexpr int kZero = 8;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Q4_0Decoder::nibbles(columns, 2, quad);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    *scale = columns.float16(0);
  }
};

template <class S>
struct Q5_0Decoder : CodeDecoder<S, DType::Q5_0> {
  static constexpr bool kCheap = false;
  static constexpr int kZero = 16;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Q5_0Decoder::nibbles(columns, 6, quad) | Q5_0Decoder::spread_bits(columns.word(2), quad);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    *scale = columns.float16(0);
  }
};

/// Two float16 values that share a 32-bit column.
template <class S>
MOEMESH_INLINE typename S::Floats half_of(typename S::Words pair, int index) {
  return S::from_float16(low_halves<S>(pair >> (16 * index)));
}

template <class S>
struct Q4_1Decoder : CodeDecoder<S, DType::Q4_1> {
  static constexpr int kZero = 0;
  static constexpr bool kHasOffset = true;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Q4_1Decoder::nibbles(columns, 4, quad);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto* offset) {
    *scale = half_of<S>(columns.word(0), 0);
    *offset = half_of<S>(columns.word(0), 1);
  }
};

template <class S>
struct Q5_1Decoder : CodeDecoder<S, DType::Q5_1> {
  static constexpr bool kCheap = false;
  static constexpr int kZero = 16;
  static constexpr bool kHasOffset = true;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Q5_1Decoder::nibbles(columns, 8, quad) | Q5_1Decoder::spread_bits(columns.word(4), quad);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto* offset) {
    *scale = half_of<S>(columns.word(0), 0);
    *offset = half_of<S>(columns.word(0), 1);
  }
};

/// q4_k and q5_k: eight 6-bit scales and minimums in 12 bytes, after their two float16 factors.
template <class S, DType Type>
struct KQuantDecoder : CodeDecoder<S, Type> {
  static constexpr bool kSharedBytes = false;
  static constexpr bool kHasOffset = true;
  static constexpr int kUnitsSharingBytes = 2;
  MOEMESH_INLINE static auto low_bits(Columns<S> columns, int offset, int unit, int quad) {
    return (columns.word(offset + 32 * (unit / 2) + 4 * quad) >> (4 * (unit % 2))) &
           KQuantDecoder::kLowNibbles;
  }
  MOEMESH_INLINE static void read_scales(Columns<S> columns, auto* scale, auto* offset,
                                         float odd_factor) {
    MOEMESH_UNROLL
    for (int field = 0; field < 2; ++field) {
      auto* out = field == 0 ? scale : offset;
      const auto factor = half_of<S>(columns.word(0) ^ 0x80000000U, field);
      const auto own = columns.word(4 + 4 * field);
      const auto first_four = own & 0x3f3f3f3fU;
      const auto last_four = ((columns.word(12) >> (4 * field)) & KQuantDecoder::kLowNibbles) |
                             ((own >> 2) & 0x30303030U);
      MOEMESH_UNROLL
      for (int unit = 0; unit < 8; ++unit) {
        out[unit] = (field == 0 && unit % 2 == 1 ? factor * odd_factor : factor) *
                    to_floats<S>(unsigned_byte<S>(unit < 4 ? first_four : last_four, unit % 4));
      }
    }
  }
};

template <class S>
struct Q4_KDecoder : KQuantDecoder<S, DType::Q4_K> {
  static constexpr int kZero = 0;
  static constexpr int kOneTokenVectors = S::int8_vectors(1, false);
  // Beside a dot product in pairs, decoding its scales again for a second tile costs too much.
  static constexpr bool kCheap = S::kByteDot != ByteDot::Int16Pairs;
  // Where any byte will do as a code, a high nibble stays put and its scale makes up for that.
  static constexpr bool kUnshifted = S::kByteDot == ByteDot::UnsignedBySigned;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int unit, int quad) {
    if constexpr (!kUnshifted) return Q4_KDecoder::low_bits(columns, 16, unit, quad);
    return columns.word(16 + 32 * (unit / 2) + 4 * quad) &
           (Q4_KDecoder::kLowNibbles << (4 * (unit % 2)));
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto* offset) {
    Q4_KDecoder::read_scales(columns, scale, offset, kUnshifted ? 1.0F / 16 : 1.0F);
  }
};

template <class S>
struct Q5_KDecoder : KQuantDecoder<S, DType::Q5_K> {
  static constexpr bool kCheap = false;
  static constexpr int kZero = 16;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int unit, int quad) {
    const auto high = Q5_KDecoder::move_bit(columns.word(16 + 4 * quad), unit, 4) & 0x10101010U;
    return Q5_KDecoder::low_bits(columns, 48, unit, quad) | high;
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto* offset) {
    Q5_KDecoder::read_scales(columns, scale, offset, 1.0F);
  }
};

/// q2_k, q3_k and q6_k: each half of a unit has a small integer scale, and the block a float16
/// factor.
///
/// A set that sums in int16 lanes takes them `Joined`: a quad is then two codes of the first half
/// and the two that lie 16 further on. Each lane sums one half, multipliers() scales the lanes as
/// they are added, and the unit takes one float step instead of two.
template <class S, DType Type, class Decoder, bool Joined>
struct TwoScaleDecoder : CodeDecoder<S, Type> {
  using Words = typename S::Words;
  static constexpr bool kSharedBytes = false;
  static constexpr bool kCheap = false;
  static constexpr bool kJoinsHalves = Joined;
  static constexpr int kUnitsSharingBytes = 4;
  static constexpr int kMostDirectTokens = Joined ? 1 : kMostTileTokens;
  static constexpr int kGroup = Joined ? 32 : 16;
  static constexpr int kHeadBytes = 0;
  static constexpr int kTailBytes = 2;

  /// The quad's bytes of the 32 from `offset`.
  MOEMESH_INLINE static Words bytes(Columns<S> columns, int offset, int quad) {
    if constexpr (!Joined) return columns.word(offset + 4 * quad);
    return columns.joined(offset + 4 * (quad / 2), quad % 2);
  }

  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    const auto factor = columns.float16(TwoScaleDecoder::kRowBytes - 2);
    MOEMESH_UNROLL
    for (int group = 0; group < 256 / kGroup; ++group) {
      const auto small = signed_byte<S>(Decoder::small_scales(columns, group / 4), group % 4);
      scale[group] = Joined ? factor : factor * to_floats<S>(small);
    }
  }

  /// Each int16 has one of the unit's two small scales in both its bytes.
  MOEMESH_INLINE static Words doubled_scales(Columns<S> columns, int unit) {
    const auto first = S::repeat_quad(Vector<uint32_t, 4>{0, 0x04040404, 0x08080808, 0x0c0c0c0c});
    return S::shuffle_bytes(Decoder::small_scales(columns, unit / 2),
                            first + (unit % 2 == 0 ? 0x01010000U : 0x03030202U));
  }
  MOEMESH_INLINE static Words multipliers(Columns<S> columns, int unit) {
    return as<Words>(as<Vector<int16_t, 2 * S::kLanes>>(doubled_scales(columns, unit)) >> 8);
  }
};

/// A small scale's byte also holds a small minimum. Joined, minimums() scales the halves' sums of
/// activations, and `offset` is their factor.
template <class S, bool Joined = false>
struct Q2_KDecoder : TwoScaleDecoder<S, DType::Q2_K, Q2_KDecoder<S, Joined>, Joined> {
  using ForInt16Pairs = Q2_KDecoder<S, true>;
  static constexpr bool kHasOffset = true;
  static constexpr int kZero = 0;
  static constexpr int kTailBytes = 0;
  /// An odd unit's codes stay four times as large, and its scale makes up for that.
  MOEMESH_INLINE static auto codes(Columns<S> columns, int unit, int quad) {
    const auto four = Q2_KDecoder::bytes(columns, 16 + 32 * (unit / 4), quad);
    return (four >> (2 * (unit & 2))) & (0x03030303U << (2 * (unit % 2)));
  }
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int four) {
    return columns.word(4 * four);
  }
  MOEMESH_INLINE static auto multipliers(Columns<S> columns, int unit) {
    return Q2_KDecoder::doubled_scales(columns, unit) & 0x000f000fU;
  }
  MOEMESH_INLINE static auto minimums(Columns<S> columns, int unit) {
    return Q2_KDecoder::doubled_scales(columns, unit) & 0x00f000f0U;
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto* offset) {
    constexpr int kGroups = 256 / Q2_KDecoder::kGroup;
    const auto even_factor = half_of<S>(columns.word(80), 0);
    const auto offset_factor = half_of<S>(columns.word(80), 1) * -0.0625F;
    MOEMESH_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const auto factor = group * 8 / kGroups % 2 == 0 ? even_factor : even_factor * 0.25F;
      const auto both = small_scales(columns, group / 4) >> (8 * (group % 4));
      scale[group] = Joined ? factor : factor * to_floats<S>(both & 0x0fU);
      offset[group] = Joined ? offset_factor : offset_factor * to_floats<S>(both & 0xf0U);
    }
  }
};

template <class S, bool Joined = false>
struct Q3_KDecoder : TwoScaleDecoder<S, DType::Q3_K, Q3_KDecoder<S, Joined>, Joined> {
  using ForInt16Pairs = Q3_KDecoder<S, true>;
  static constexpr int kZero = 4;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int unit, int quad) {
    const auto low = Q3_KDecoder::bytes(columns, 32 + 32 * (unit / 4), quad) >> (2 * (unit % 4));
    const auto high = Q3_KDecoder::move_bit(Q3_KDecoder::bytes(columns, 0, quad), unit, 2);
    return (low & 0x03030303U) | (high & 0x04040404U);
  }
  /// Four of them, as int8.
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int four) {
    const auto low = columns.word(96 + 4 * (four % 2)) >> (4 * (four / 2));
    const auto high = Q3_KDecoder::move_bit(columns.word(104), 2 * four, 4);
    const auto stored = (low & Q3_KDecoder::kLowNibbles) | (high & 0x30303030U);
    return as<typename S::Words>(as<typename S::Bytes>(stored) - uint8_t{32});
  }
};

template <class S, bool Joined = false>
struct Q6_KDecoder : TwoScaleDecoder<S, DType::Q6_K, Q6_KDecoder<S, Joined>, Joined> {
  using ForInt16Pairs = Q6_KDecoder<S, true>;
  static constexpr int kZero = 32;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int unit, int quad) {
    const int half = unit / 4;
    const int part = unit % 4;
    const auto low =
        Q6_KDecoder::bytes(columns, 64 * half + 32 * (part % 2), quad) >> (4 * (part / 2));
    const auto high =
        Q6_KDecoder::move_bit(Q6_KDecoder::bytes(columns, 128 + 32 * half, quad), 2 * part, 4);
    return (low & Q6_KDecoder::kLowNibbles) | (high & 0x30303030U);
  }
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int four) {
    return columns.word(192 + 4 * four);
  }
};

template <class S>
struct Iq4NlDecoder : CodeDecoder<S, DType::IQ4_NL> {
  static constexpr CodeRange kRange = CodeRange::FullBytes;
  static constexpr int kZero = Iq4NlDecoder::kFullByteZero;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Iq4NlDecoder::iq4_levels(Iq4NlDecoder::nibbles(columns, 2, quad));
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    *scale = columns.float16(0);
  }
};

template <class S>
struct Iq4XsDecoder : CodeDecoder<S, DType::IQ4_XS> {
  static constexpr CodeRange kRange = CodeRange::FullBytes;
  static constexpr int kZero = Iq4XsDecoder::kFullByteZero;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int unit, int quad) {
    return Iq4XsDecoder::iq4_levels(Iq4XsDecoder::nibbles(columns, 8 + 16 * unit, quad));
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    const auto factor = half_of<S>(columns.word(0), 0);
    MOEMESH_UNROLL
    for (int unit = 0; unit < 8; ++unit) {
      const auto low = (columns.word(4) >> (4 * unit)) & 0xfU;
      const auto high = (columns.word(0) >> (12 + 2 * unit)) & 0x30U;
      scale[unit] = factor * to_floats<S>((low | high) - 32U);
    }
  }
};

template <class S>
struct Mxfp4Decoder : CodeDecoder<S, DType::MXFP4> {
  static constexpr int kZero = 12;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Mxfp4Decoder::fp4_levels(Mxfp4Decoder::nibbles(columns, 1, quad));
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    // 2^(exponent - 128), which is subnormal for exponents 0 and 1.
    const auto normal = as<typename S::Ints>((columns.byte(0) - 1U) << 23);
    const auto subnormal = as<typename S::Ints>((columns.byte(0) + 1U) << 21);
    *scale = as<typename S::Floats>(normal > subnormal ? normal : subnormal);
  }
};

/// NVFP4 has each 16 values in 8 bytes of their own.
template <class S, DType Type>
struct Fp4In16s : CodeDecoder<S, Type> {
  static constexpr bool kSharedBytes = false;
  static constexpr int kZero = 12;
  static constexpr int kGroup = 16;
  static constexpr int kMostDirectTokens = 2;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int unit, int quad) {
    constexpr int kCodesAt = Fp4In16s::kRowBytes - Fp4In16s::kValues / 2;
    const auto both = columns.word(kCodesAt + 16 * unit + 8 * (quad / 4) + 4 * (quad % 2));
    return Fp4In16s::fp4_levels((both >> (4 * (quad / 2 % 2))) & Fp4In16s::kLowNibbles);
  }
};

template <class S>
struct Nvfp4Decoder : Fp4In16s<S, DType::NVFP4> {
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    MOEMESH_UNROLL
    for (int group = 0; group < 4; ++group) {
      // ggml ignores the sign, and reads 0x7f as 0.
      const auto stored = unsigned_byte<S>(columns.word(0), group);
      scale[group] = e4m3_magnitude<S>(stored == 0x7f ? typename S::Words{} : stored) * 128.0F;
    }
  }
};

/// The layout that all these formats widen to: a byte for each code, then float32 scales.
template <class S, int Group, bool HasOffset, CodeRange Range, bool HasBias, bool JoinsHalves>
struct WidenedDecoder {
  static constexpr bool kSharedBytes = false;
  static constexpr bool kUnrollsUnits = false;
  static constexpr int kValues = 32;
  static constexpr int kGroup = Group;
  static constexpr int kZero = 0;  // already part of the offset
  static constexpr bool kHasBias = HasBias;
  static constexpr bool kHasOffset = HasOffset;
  static constexpr bool kJoinsHalves = JoinsHalves;
  static constexpr CodeRange kRange = Range;
  static constexpr bool kScalesApart = false;
  static constexpr int kUnitScales = 0;
  static constexpr int kOffsetAt = 32 + 4 * (32 / Group);
  static constexpr int kMultipliersAt = kOffsetAt + (HasOffset ? 4 * (32 / Group) : 0);
  static constexpr int kRowBytes = kMultipliersAt + (!JoinsHalves ? 0 : HasOffset ? 8 : 4);
  MOEMESH_INLINE static auto multipliers(Columns<S> columns, int) {
    return columns.word(kMultipliersAt);
  }
  MOEMESH_INLINE static auto minimums(Columns<S> columns, int) {
    return columns.word(kMultipliersAt + 4);
  }
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return columns.word(4 * quad);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto* offset) {
    MOEMESH_UNROLL
    for (int group = 0; group < 32 / Group; ++group) {
      scale[group] = columns.float32(32 + 4 * group);
      if constexpr (HasOffset) offset[group] = columns.float32(kOffsetAt + 4 * group);
    }
  }
};

/// Gives a block's units, in their order.
template <class S, class Decoder>
struct UnitReader {
  Columns<S> columns;

  MOEMESH_INLINE void read(int unit, typename S::Words (&codes)[8]) const {
    MOEMESH_UNROLL
    for (int quad = 0; quad < 8; ++quad) codes[quad] = Decoder::codes(columns, unit, quad);
  }
};
template <class S, class Decoder>
requires requires { typename Decoder::Reader; }
struct UnitReader<S, Decoder> : Decoder::Reader {
  MOEMESH_INLINE explicit UnitReader(Columns<S> columns) : Decoder::Reader(columns) {}
};

/// The column of the code at `place` of a block.
template <class Decoder>
MOEMESH_INLINE constexpr int column_of(int place) {
  constexpr int kRun = Decoder::kEvensFirst == 0 ? 2 : Decoder::kEvensFirst;
  return place / kRun * kRun + place % (kRun / 2) * 2 + place % kRun / (kRun / 2);
}

}  // namespace moemesh::cpu
