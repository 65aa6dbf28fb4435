#include "cpu/gemm/from_fast.h"

#include <array>
#include <cstring>

#include "core/formats.h"
#include "cpu/gemm/kernels/codebooks.h"

namespace moemesh::cpu {
namespace {

/// A fast block, as kernels/common/fast_decoders.h lays it out.
class FastBlock {
 public:
  FastBlock(const std::byte* bytes, int size, int index_bits)
      : bytes_(bytes), bits_(index_bits), units_at_(size - 32 * index_bits) {}

  [[nodiscard]] uint32_t factor() const { return byte(0) | byte(1) << 8; }
  [[nodiscard]] uint32_t scale(int group) const {
    return byte(2 + group / 2) >> group % 2 * 4 & 15;
  }

  /// The level that value `place` has, less its sign.
  [[nodiscard]] uint32_t level(int place) const { return index(place) & (bits_ == 4 ? 7 : 3); }
  /// Of values 8 * `eight` and on.
  [[nodiscard]] uint32_t signs(int eight) const {
    if (bits_ == 2) return byte(units_at_ - 4 + eight / 8) >> eight % 8 & 1;
    uint32_t bits = 0;
    for (int place = 0; place < 8; ++place)
      bits |= index(8 * eight + place) >> (bits_ - 1) << place;
    return bits;
  }

 private:
  [[nodiscard]] uint32_t byte(int at) const { return std::to_integer<uint32_t>(bytes_[at]); }
  [[nodiscard]] uint32_t index(int place) const {
    const int quad = place % 32 / 4;
    const auto word = [&](int number) {
      return byte(units_at_ + 4 * (place / 32 * bits_ + number) + place % 4);
    };
    if (bits_ == 4) return word(quad % 4) >> quad / 4 * 4 & 15;
    if (bits_ == 2) return word(quad / 4) >> quad % 4 * 2 & 3;
    if (quad < 6) return word(quad / 2) >> quad % 2 * 3 & 7;
    return word(quad - 6) >> 6 | (word(2) >> quad & 1) << 2;
  }

  const std::byte* bytes_;
  int bits_;
  int units_at_;
};

/// Where each entry stands in a codebook.
template <const auto& Book>
uint32_t place_of(const FastBlock& block, int entry, int values) {
  static const auto& places = *[] {
    auto* table = new std::array<uint16_t, 1 << 16>();  // Outlives calls made during exit.
    for (size_t place = 0; place < std::size(Book.halves); ++place)
      table->at(Book.halves[place]) = place;
    return table;
  }();
  constexpr std::array kNibbleAt = {0, 8, 4, 12};
  uint32_t levels = 0;
  for (int value = 0; value < values; ++value) {
    levels |= block.level(entry * values + value) << (kNibbleAt.at(value % 4) + value / 4 * 2);
  }
  return places[levels];
}

}  // namespace

void restore_block(DType format, const std::byte* fast, std::byte* stored) {
  std::memset(stored, 0, format_of(format).block_bytes);
  // Writes `bits` bits of `value`, which start `bit` bits after byte `offset`.
  const auto put = [stored](int offset, int bit, int bits, uint32_t value) {
    value = (value & ((1U << bits) - 1)) << bit % 8;
    for (int at = offset + bit / 8; value != 0; ++at, value >>= 8) stored[at] |= std::byte(value);
  };
  const bool is_iq3 = format == DType::IQ3_S || format == DType::IQ3_XXS;
  const bool is_iq1 = format == DType::IQ1_S || format == DType::IQ1_M;
  const FastBlock block(fast, format_of(format).fast_bytes, is_iq3 ? 4 : is_iq1 ? 2 : 3);
  if (format != DType::IQ1_M) put(0, 0, 16, block.factor());

  for (int eight = 0; eight < 32; ++eight) {
    const int unit = eight / 4;
    const int part = eight % 4;
    const int half = eight / 2;
    const uint32_t signs = block.signs(eight);
    if (format == DType::IQ3_S) {
      for (const int entry : {2 * eight, 2 * eight + 1}) {
        const uint32_t place = place_of<kIq3SCodebook>(block, entry, 4);
        put(2 + entry, 0, 8, place);
        put(66, entry, 1, place >> 8);
      }
      put(74 + eight, 0, 8, signs);
      put(106, 4 * unit, 4, block.scale(unit));
    } else if (format == DType::IQ3_XXS) {
      for (const int entry : {2 * eight, 2 * eight + 1}) {
        put(2 + entry, 0, 8, place_of<kIq3XxsCodebook>(block, entry, 4));
      }
      put(66 + 4 * unit, 7 * part, 7, signs);
      put(66 + 4 * unit, 28, 4, block.scale(unit));
    } else if (format == DType::IQ2_S) {
      const uint32_t place = place_of<kIq2SCodebook>(block, eight, 8);
      put(2 + eight, 0, 8, place);
      put(34 + eight, 0, 8, signs);
      put(66, 2 * eight, 2, place >> 8);
      put(74, 4 * half, 4, block.scale(half));
    } else if (format == DType::IQ2_XS) {
      put(2 + 2 * eight, 0, 16, place_of<kIq2XsCodebook>(block, eight, 8) | signs << 9);
      put(66, 4 * half, 4, block.scale(half));
    } else if (format == DType::IQ2_XXS) {
      put(2 + 8 * unit + part, 0, 8, place_of<kIq2XxsCodebook>(block, eight, 8));
      put(6 + 8 * unit, 7 * part, 7, signs);
      put(6 + 8 * unit, 28, 4, block.scale(unit));
    } else if (format == DType::IQ1_S) {
      const uint32_t place = place_of<kIq1Codebook>(block, eight, 8);
      put(2 + eight, 0, 8, place);
      put(34 + 2 * unit, 3 * part, 3, place >> 8);
      put(34 + 2 * unit, 12, 4, block.scale(half) | signs << 3);
    } else {
      const uint32_t place = place_of<kIq1Codebook>(block, eight, 8);
      put(eight, 0, 8, place);
      put(32, 4 * eight, 4, place >> 8 | signs << 3);
      put(48 + half / 4 * 2, half % 4 * 3, 3, block.scale(half));
      put(48 + half / 4 * 2, 12, 4, block.factor() >> half / 4 * 4);
    }
  }
}

}  // namespace moemesh::cpu
