#pragma once

#include "cpu/gemm/kernels/common/code_decoders.h"

// The IQ formats without their codebooks. Each value is one of a few levels, times a float16 factor
// for the block, times 2s + 1 with a 4-bit s for the group. A fast block holds the factor, then
// every s, then each value's index among the levels. The top bit of an index is its sign.
namespace moemesh::cpu {

struct Iq3SLevels {
  static constexpr int kIndexBits = 4;
  static constexpr int kGroup = 32;
  static constexpr float kFactor = 1;
  static constexpr int kLargest = 15;
  MOEMESH_INLINE static Vector<int8_t, 16> table() {
    return Vector<int8_t, 16>{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
  }
};

struct Iq3XxsLevels {
  static constexpr int kIndexBits = 4;
  static constexpr int kGroup = 32;
  static constexpr float kFactor = 0.5F;
  static constexpr int kLargest = 31;
  MOEMESH_INLINE static Vector<int8_t, 16> table() {
    return Vector<int8_t, 16>{2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31};
  }
};

template <int Group>
struct Iq2Levels {
  static constexpr int kIndexBits = 3;
  static constexpr int kGroup = Group;
  static constexpr float kFactor = 0.125F;
  static constexpr int kLargest = 43;
  MOEMESH_INLINE static Vector<int8_t, 16> table() {
    return Vector<int8_t, 16>{8, 25, 43, 0, -8, -25, -43, 0};
  }
};

/// -1, 0 or 1, shifted by 1/8. The sign is that of the shift, and each 8 values share one.
struct Iq1Levels {
  static constexpr int kIndexBits = 2;
  static constexpr int kGroup = 16;
  static constexpr float kFactor = 0.125F;
  static constexpr int kLargest = 9;
  MOEMESH_INLINE static Vector<int8_t, 16> table() {
    return Vector<int8_t, 16>{-7, 1, 9, 0, -9, -1, 7, 0};
  }
};

/// What a format's compact and fast decoders share, so that both give the same bits.
template <class S, DType Type, Layout In, class Levels>
struct LevelDecoder : CodeDecoder<S, Type, In> {
  using Words = typename S::Words;
  static constexpr int kGroup = Levels::kGroup;
  static constexpr int kZero = Levels::kLargest;
  static constexpr CodeRange kRange =
      kZero * kGroup <= 512 ? CodeRange::Narrow : CodeRange::SevenBits;
  static constexpr bool kUnrollsUnits = false;
  static constexpr int kScaleWords = 32 / kGroup;

  MOEMESH_INLINE static Words code_of(Words indices) {
    return LevelDecoder::template levels<kZero>(Levels::table(), indices);
  }

  /// `small` has eight values of s in each word.
  MOEMESH_INLINE static void apply_scales(typename S::Floats factor, const Words* small,
                                          typename S::Floats* scale) {
    const auto unit = factor * Levels::kFactor;
    MOEMESH_UNROLL
    for (int group = 0; group < 8 * kScaleWords; ++group) {
      const int shift = 4 * (group % 8) - 1;
      const Words doubled = shift < 0 ? small[group / 8] << 1 : small[group / 8] >> shift;
      scale[group] = unit * to_floats<S>((doubled & 0x1eU) | 1U);
    }
  }
};

/// A unit's indices take kIndexBits words, with a quad in the same bits of a word's four bytes.
///   4 bits: quad q is a nibble of word q % 4.
///   3 bits: quads 2w and 2w + 1 are the low six bits of word w. Quads 6 and 7 have the top two
///           bits of words 0 and 1, and their signs at the top of word 2.
///   2 bits: four quads a word. One word before the units has the signs of the block's eights.
template <class S, DType Type, class Levels>
struct FastDecoder : LevelDecoder<S, Type, Layout::Fast, Levels> {
  using Words = typename S::Words;
  static constexpr int kBits = Levels::kIndexBits;
  static constexpr bool kSharedBytes = kBits == 4;
  static constexpr int kSignsAt = 2 + 4 * FastDecoder::kScaleWords;
  static constexpr int kUnitsAt = kSignsAt + (kBits == 2 ? 4 : 0);
  static_assert(kUnitsAt + 32 * kBits == FastDecoder::kRowBytes);

  MOEMESH_INLINE static Words indices(Columns<S> columns, int unit, int quad) {
    const int first = kUnitsAt + 4 * kBits * unit;
    if constexpr (kBits == 4) {
      return FastDecoder::nibbles(columns, first, quad);
    } else if constexpr (kBits == 3) {
      if (quad < 6) return (columns.word(first + 4 * (quad / 2)) >> (3 * (quad % 2))) & 0x07070707U;
      return ((columns.word(first + 4 * (quad - 6)) >> 6) & 0x03030303U) |
             ((columns.word(first + 8) >> (quad - 2)) & 0x04040404U);
    } else {
      const Words low = (columns.word(first + 4 * (quad / 4)) >> (2 * (quad % 4))) & 0x03030303U;
      const Words sign = (columns.word(kSignsAt) >> (4 * unit)) & (1U << (quad / 2));
      return sign != 0 ? low | 0x04040404U : low;
    }
  }

  MOEMESH_INLINE static Words codes(Columns<S> columns, int unit, int quad) {
    return FastDecoder::code_of(indices(columns, unit, quad));
  }

  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    const Words small[] = {columns.word(2), columns.word(kSignsAt - 4)};
    FastDecoder::apply_scales(columns.float16(0), small, scale);
  }

  /// The inverse of indices(). Returns the unit's bits of the word of signs.
  MOEMESH_INLINE static Words join(const Words (&quads)[8], Words (&words)[kBits]) {
    Words signs{};
    MOEMESH_UNROLL
    for (int word = 0; word < kBits; ++word) {
      if constexpr (kBits == 4) {
        words[word] = quads[word] | quads[word + 4] << 4;
      } else if constexpr (kBits == 3) {
        const Words top = word < 2 ? (quads[6 + word] & 0x03030303U) << 6
                                   : (quads[6] & 0x04040404U) << 4 | (quads[7] & 0x04040404U) << 5;
        words[word] = quads[2 * word] | quads[2 * word + 1] << 3 | top;
      } else {
        words[word] = Words{};
        MOEMESH_UNROLL
        for (int quad = 0; quad < 4; ++quad) {
          words[word] |= (quads[4 * word + quad] & 0x03030303U) << (2 * quad);
          signs |= ((quads[4 * word + quad] >> 2) & 1U) << (2 * word + quad / 2);
        }
      }
    }
    return signs;
  }
};

/// Rewrites a piece of a panel in the fast layout.
template <class S, class Compact>
void compact_to_fast(const PanelPiece& piece, std::byte* panel, PrefetchShare prefetch) {
  using Fast = typename Compact::Fast;
  using Words = typename S::Words;
  const int64_t blocks = piece.depth / Compact::kValues;
  Prefetcher<S> prefetcher(prefetch, blocks * (kPanelRows / S::kLanes));
  for (int64_t block = 0; block < blocks; ++block, panel += Fast::kRowBytes * kPanelRows) {
    MOEMESH_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      prefetcher.step();
      const auto columns = columns_of<S, Compact>(piece, block, row);
      std::byte* const out = panel + 4 * row;
      store(panel + 2 * row, low_halves<S>(Compact::factor_bits(columns)));
      MOEMESH_UNROLL
      for (int word = 0; word < Fast::kScaleWords; ++word) {
        store(out + (2 + 4 * word) * kPanelRows, Compact::small_scales(columns, word));
      }
      const typename Compact::Reader reader(columns);
      Words signs{};
      MOEMESH_NO_UNROLL
      for (int unit = 0; unit < 8; ++unit) {
        Words quads[8];
        Words words[Fast::kBits];
        reader.indices(unit, quads);
        signs |= Fast::join(quads, words) << (4 * unit);
        MOEMESH_UNROLL
        for (int word = 0; word < Fast::kBits; ++word) {
          store(out + (Fast::kUnitsAt + 4 * (Fast::kBits * unit + word)) * kPanelRows, words[word]);
        }
      }
      if constexpr (Fast::kBits == 2) store(out + Fast::kSignsAt * kPanelRows, signs);
    }
  }
}

}  // namespace moemesh::cpu
