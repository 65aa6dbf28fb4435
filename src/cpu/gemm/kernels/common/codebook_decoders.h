#pragma once

#include "cpu/gemm/kernels/codebooks.h"
#include "cpu/gemm/kernels/common/fast_decoders.h"

// The IQ formats as their files hold them. Each says where a unit's fields lie:
//   entry_pair(columns, unit, pair)   two places in the codebook, in the halves of each lane
//   signs(columns, unit)              a bit for each value
//   small_scales(columns, word)       eight values of s, as the fast layout has them
// Pair p has entries p and p + 2 of each four.
namespace moemesh::cpu {

/// Picks from 64 entries at a time, and then among those picks by the indices' higher bits.
template <class S, int Entries>
MOEMESH_INLINE typename S::Shorts permute_tree(const uint16_t* table, typename S::Shorts indices) {
  using Shorts = typename S::Shorts;
  if constexpr (Entries == 4 * S::kLanes) {
    return S::permute_halves(load<Shorts>(table), load<Shorts>(table + Entries / 2), indices);
  } else {
    const Shorts low = permute_tree<S, Entries / 2>(table, indices);
    const Shorts high = permute_tree<S, Entries / 2>(table + Entries / 2, indices);
    return (indices & (Entries / 2)) == 0 ? low : high;
  }
}

/// Lane i is table[places[2 * i]]. On most processors plain loads beat the gather instructions.
/// Volatile, or the compiler moves each place through the vector units, which is slower.
template <class S, int... Lane>
MOEMESH_INLINE typename S::Words load_lanes(const uint32_t* table, const volatile uint16_t* places,
                                            std::integer_sequence<int, Lane...>) {
  return typename S::Words{table[places[2 * Lane]]...};
}

template <class Self, class S, DType Type, class Levels, const auto& Book, DType Twin = Type>
struct CodebookDecoder : LevelDecoder<S, Type, Layout::Packed, Levels> {
  using Words = typename S::Words;
  using Fast = FastDecoder<S, Twin, Levels>;   // formats with the same levels share its kernels
  static constexpr int kMostDirectTokens = 0;  // beside the look-ups, widening costs nothing
  static constexpr int kQuadsPerEntry = Levels::kIndexBits == 4 ? 1 : 2;
  static constexpr int kPairs = 4 / kQuadsPerEntry;
  static constexpr int kEntries = Book.kEntries;

  /// Finds the places of a whole block first, so that the look-ups wait for nothing.
  class Reader {
   public:
    MOEMESH_INLINE explicit Reader(Columns<S> columns) : columns_(columns) {
      MOEMESH_UNROLL
      for (int unit = 0; kUsesLoads && unit < 8; ++unit) {
        MOEMESH_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          store(places_[unit][pair], Self::entry_pair(columns, unit, pair));
        }
      }
    }

    MOEMESH_INLINE void indices(int unit, Words (&quads)[8]) const {
      const Words signs = Self::signs(columns_, unit);
      MOEMESH_UNROLL
      for (int index = 0; index < 2 * kPairs; ++index) {
        const int pair = index / 2;
        const int entry = pair / 2 * 4 + pair % 2 + index % 2 * 2;
        const Words words = look_up(unit, pair, index % 2);
        if constexpr (kQuadsPerEntry == 1) {
          quads[entry] = words | Self::spread_bits(signs, entry, 8);
        } else {
          quads[2 * entry] = (words & 0x03030303U) | Self::spread_bits(signs, 2 * entry, 4);
          quads[2 * entry + 1] =
              ((words >> 2) & 0x03030303U) | Self::spread_bits(signs, 2 * entry + 1, 4);
        }
      }
    }

    MOEMESH_INLINE void read(int unit, Words (&codes)[8]) const {
      indices(unit, codes);
      MOEMESH_UNROLL
      for (Words& quad : codes) quad = Self::code_of(quad);
    }

   private:
    static constexpr bool kPermutes = kEntries <= S::kMostPermutedEntries;
    static constexpr bool kUsesLoads = !kPermutes && !requires {
      S::gather_words(Book.words, Words{});
    };

    /// As Codebook::words has them. Entries of eight values may have other bits in the high
    /// nibbles.
    [[nodiscard]] MOEMESH_INLINE Words look_up(int unit, int pair, int half) const {
      if constexpr (kUsesLoads) {
        return load_lanes<S>(Book.words, places_[unit][pair] + half,
                             std::make_integer_sequence<int, S::kLanes>{});
      } else if constexpr (kPermutes) {
        const auto places = as<typename S::Shorts>(Self::entry_pair(columns_, unit, pair));
        const auto entries = as<Words>(permute_tree<S, kEntries>(Book.halves, places));
        const Words swapped = ((entries >> 12) ^ entries) & 0xf0f0U;
        const Words words = (entries ^ swapped ^ (swapped << 12)) >> (4 * half);
        return kQuadsPerEntry == 1 ? words & 0x07070707U : words;
      } else {
        const Words places = Self::entry_pair(columns_, unit, pair);
        return S::gather_words(Book.words, half == 0 ? places & 0xffffU : places >> 16);
      }
    }

    Columns<S> columns_;
    alignas(64) uint16_t places_[8][kPairs][2 * S::kLanes];
  };

  MOEMESH_INLINE static Words factor_bits(Columns<S> columns) {
    return S::load_halves(columns.template at<2>(0));
  }

  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    const Words small[] = {Self::small_scales(columns, 0),
                           Self::small_scales(columns, Self::kScaleWords - 1)};
    Self::apply_scales(half_of<S>(Self::factor_bits(columns), 0), small, scale);
  }

  /// Bytes `first` and `first` + 2 of a word.
  MOEMESH_INLINE static Words two_bytes(Words word, int first) {
    return (word >> (8 * first)) & 0x00ff00ffU;
  }
  /// Item `index` of a run of fields of `Bits` bits.
  template <int Bits>
  MOEMESH_INLINE static Words field(Columns<S> columns, int offset, int index) {
    return (columns.word(offset + index * Bits / 32 * 4) >> (index * Bits % 32)) &
           ((1U << Bits) - 1);
  }
  /// Each byte has seven signs, and the eighth makes their number even.
  MOEMESH_INLINE static Words with_parity(Words sevens) {
    Words folded = sevens ^ (sevens << 4);
    folded ^= folded << 2;
    return sevens | ((folded ^ (folded << 1)) & 0x80808080U);
  }
  /// From a word with four times seven signs below a 4-bit scale.
  MOEMESH_INLINE static Words signs_below_scale(Words word) {
    return with_parity((word & 0x7fU) | ((word << 1) & 0x7f00U) | ((word << 2) & 0x7f0000U) |
                       ((word << 3) & 0x7f000000U));
  }
  MOEMESH_INLINE static Words scales_above_signs(Columns<S> columns, int offset, int step) {
    Words small{};
    MOEMESH_UNROLL
    for (int unit = 0; unit < 8; ++unit) {
      small |= (columns.word(offset + step * unit) >> 28) << (4 * unit);
    }
    return small;
  }
};

template <class S>
struct Iq3SDecoder : CodebookDecoder<Iq3SDecoder<S>, S, DType::IQ3_S, Iq3SLevels, kIq3SCodebook> {
  MOEMESH_INLINE static auto entry_pair(Columns<S> columns, int unit, int pair) {
    const auto high = Iq3SDecoder::template field<8>(columns, 66, unit);
    return Iq3SDecoder::two_bytes(columns.word(2 + 8 * unit + 4 * (pair / 2)), pair % 2) |
           (((high | high << 14) << (8 - pair / 2 * 4 - pair % 2)) & 0x01000100U);
  }
  MOEMESH_INLINE static auto signs(Columns<S> columns, int unit) {
    return columns.word(74 + 4 * unit);
  }
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int) { return columns.word(106); }
};

template <class S>
struct Iq3XxsDecoder
    : CodebookDecoder<Iq3XxsDecoder<S>, S, DType::IQ3_XXS, Iq3XxsLevels, kIq3XxsCodebook> {
  MOEMESH_INLINE static auto entry_pair(Columns<S> columns, int unit, int pair) {
    return Iq3XxsDecoder::two_bytes(columns.word(2 + 8 * unit + 4 * (pair / 2)), pair % 2);
  }
  MOEMESH_INLINE static auto signs(Columns<S> columns, int unit) {
    return Iq3XxsDecoder::signs_below_scale(columns.word(66 + 4 * unit));
  }
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int) {
    return Iq3XxsDecoder::scales_above_signs(columns, 66, 4);
  }
};

template <class S>
struct Iq2SDecoder
    : CodebookDecoder<Iq2SDecoder<S>, S, DType::IQ2_S, Iq2Levels<16>, kIq2SCodebook> {
  MOEMESH_INLINE static auto entry_pair(Columns<S> columns, int unit, int pair) {
    const auto high = Iq2SDecoder::template field<8>(columns, 66, unit);
    return Iq2SDecoder::two_bytes(columns.word(2 + 4 * unit), pair) |
           (((high | high << 12) << (8 - 2 * pair)) & 0x03000300U);
  }
  MOEMESH_INLINE static auto signs(Columns<S> columns, int unit) {
    return columns.word(34 + 4 * unit);
  }
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int word) {
    return columns.word(74 + 4 * word);
  }
};

template <class S>
struct Iq2XsDecoder : CodebookDecoder<Iq2XsDecoder<S>, S, DType::IQ2_XS, Iq2Levels<16>,
                                      kIq2XsCodebook, DType::IQ2_S> {
  /// Each half has a 9-bit place below seven signs.
  MOEMESH_INLINE static auto halves(Columns<S> columns, int unit, int pair) {
    const auto first = columns.word(2 + 8 * unit);
    const auto second = columns.word(6 + 8 * unit);
    return pair == 0 ? (first & 0xffffU) | second << 16 : first >> 16 | (second & 0xffff0000U);
  }
  MOEMESH_INLINE static auto entry_pair(Columns<S> columns, int unit, int pair) {
    return halves(columns, unit, pair) & 0x01ff01ffU;
  }
  MOEMESH_INLINE static auto signs(Columns<S> columns, int unit) {
    return Iq2XsDecoder::with_parity(((halves(columns, unit, 0) >> 9) & 0x007f007fU) |
                                     ((halves(columns, unit, 1) >> 1) & 0x7f007f00U));
  }
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int word) {
    return columns.word(66 + 4 * word);
  }
};

template <class S>
struct Iq2XxsDecoder
    : CodebookDecoder<Iq2XxsDecoder<S>, S, DType::IQ2_XXS, Iq2Levels<32>, kIq2XxsCodebook> {
  MOEMESH_INLINE static auto entry_pair(Columns<S> columns, int unit, int pair) {
    return Iq2XxsDecoder::two_bytes(columns.word(2 + 8 * unit), pair);
  }
  MOEMESH_INLINE static auto signs(Columns<S> columns, int unit) {
    return Iq2XxsDecoder::signs_below_scale(columns.word(6 + 8 * unit));
  }
  MOEMESH_INLINE static auto small_scales(Columns<S> columns, int) {
    return Iq2XxsDecoder::scales_above_signs(columns, 6, 8);
  }
};

/// A unit's 16 bits are 3 high bits for each entry, a 3-bit scale and the sign of its shift.
template <class S>
struct Iq1SDecoder : CodebookDecoder<Iq1SDecoder<S>, S, DType::IQ1_S, Iq1Levels, kIq1Codebook> {
  using Words = typename S::Words;
  MOEMESH_INLINE static Words high(Columns<S> columns, int unit) {
    return Iq1SDecoder::template field<16>(columns, 34, unit);
  }
  MOEMESH_INLINE static Words entry_pair(Columns<S> columns, int unit, int pair) {
    const Words bits = high(columns, unit);
    return Iq1SDecoder::two_bytes(columns.word(2 + 4 * unit), pair) |
           (((bits | bits << 10) << (8 - 3 * pair)) & 0x07000700U);
  }
  MOEMESH_INLINE static Words signs(Columns<S> columns, int unit) {
    return -(high(columns, unit) >> 15);
  }
  MOEMESH_INLINE static Words small_scales(Columns<S> columns, int word) {
    Words small{};
    MOEMESH_UNROLL
    for (int unit = 0; unit < 4; ++unit) {
      small |= ((high(columns, 4 * word + unit) >> 12) & 7U) << (8 * unit);
    }
    return small | small << 4;
  }
};

/// Each entry has a nibble of 3 high bits and a sign. Each four 3-bit scales have a nibble of the
/// factor above them.
template <class S>
struct Iq1MDecoder
    : CodebookDecoder<Iq1MDecoder<S>, S, DType::IQ1_M, Iq1Levels, kIq1Codebook, DType::IQ1_S> {
  using Words = typename S::Words;
  MOEMESH_INLINE static Words nibble_pair(Columns<S> columns, int unit, int pair) {
    const Words bits = Iq1MDecoder::template field<16>(columns, 32, unit);
    return (bits | bits << 8) << (8 - 4 * pair);
  }
  MOEMESH_INLINE static Words entry_pair(Columns<S> columns, int unit, int pair) {
    return Iq1MDecoder::two_bytes(columns.word(4 * unit), pair) |
           (nibble_pair(columns, unit, pair) & 0x07000700U);
  }
  MOEMESH_INLINE static Words signs(Columns<S> columns, int unit) {
    const Words ones = ((nibble_pair(columns, unit, 0) >> 11) & 0x00010001U) |
                       ((nibble_pair(columns, unit, 1) >> 3) & 0x01000100U);
    return (ones << 8) - ones;
  }
  MOEMESH_INLINE static Words small_scales(Columns<S> columns, int word) {
    const Words stored = columns.word(48 + 4 * word);
    return (stored & 0x00070007U) | ((stored << 1) & 0x00700070U) | ((stored << 2) & 0x07000700U) |
           ((stored << 3) & 0x70007000U);
  }
  MOEMESH_INLINE static Words factor_bits(Columns<S> columns) {
    const Words low = columns.word(48);
    const Words high = columns.word(52);
    return ((low >> 12) & 0xfU) | ((low >> 24) & 0xf0U) | ((high >> 4) & 0xf00U) |
           ((high >> 16) & 0xf000U);
  }
};

}  // namespace moemesh::cpu
