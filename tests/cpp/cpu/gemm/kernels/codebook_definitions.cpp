// The codebooks are the library's own data, which the Python tests compare with the gguf package.
#include <bit>
#include <stdexcept>

#include "cpu/gemm/kernels/codebooks.h"
#include "cpu/gemm/kernels/definitions.h"

namespace moemesh::cpu::definition {
namespace {

constexpr int kNibbleShifts[] = {0, 8, 4, 12};
constexpr double kIq2Sizes[] = {8, 25, 43};
constexpr double kIq3XxsSizes[] = {4, 12, 20, 28, 36, 44, 52, 62};

int one_of_four(uint16_t entry, int i) { return (entry >> kNibbleShifts[i % 4]) % 16; }
int one_of_eight(uint16_t entry, int i) { return (one_of_four(entry, i) >> i % 8 / 4 * 2) % 4; }

/// `count` bits from bit `first` of the bytes.
uint32_t bits_at(const uint8_t* bytes, int first, int count) {
  uint32_t value = 0;
  for (int bit = first + count; bit-- > first;) value = 2 * value + (bytes[bit / 8] >> bit % 8) % 2;
  return value;
}

double sign_at(const uint8_t* bytes, int bit) { return bits_at(bytes, bit, 1) == 0 ? 1 : -1; }

/// Seven signs are stored, and the eighth makes the number of negative values even.
double even_sign(uint32_t seven, int i) {
  return (i % 8 == 7 ? std::popcount(seven) : seven >> i % 8) % 2 == 0 ? 1 : -1;
}

Weight iq1_m(const uint8_t* block, int i) {
  uint32_t factor = 0;
  for (int part = 4; part-- > 0;) factor = 16 * factor + bits_at(block + 48, 16 * part + 12, 4);
  const uint32_t scale = bits_at(block + 48, i / 64 * 16 + i % 64 / 16 * 3, 3);
  const uint16_t entry =
      kIq1Codebook.halves[block[i / 8] + 256 * bits_at(block + 32, i / 8 * 4, 3)];
  return {kFloat16.decode(factor) * (2 * scale + 1),
          one_of_eight(entry, i) - 1 + sign_at(block + 32, i / 8 * 4 + 3) / 8};
}

}  // namespace

Weight decode_from_codebook(DType format, const uint8_t* block, int i) {
  const double factor = kFloat16.decode(little_endian(block, 2));
  const int unit = i / 32;
  const int eight = i % 32 / 8;
  switch (format) {
    case DType::IQ3_S: {
      const uint16_t entry =
          kIq3SCodebook.halves[block[2 + i / 4] + 256 * bits_at(block + 66, i / 4, 1)];
      return {factor * (1 + 2 * bits_at(block + 106, 4 * unit, 4)),
              (1 + 2 * one_of_four(entry, i)) * sign_at(block + 74, i)};
    }
    case DType::IQ3_XXS: {
      const uint8_t* word = block + 66 + 4 * unit;
      return {factor * (0.5 + bits_at(word, 28, 4)) / 2,
              kIq3XxsSizes[one_of_four(kIq3XxsCodebook.halves[block[2 + i / 4]], i)] *
                  even_sign(bits_at(word, 7 * eight, 7), i)};
    }
    case DType::IQ2_S: {
      const uint16_t entry =
          kIq2SCodebook.halves[block[2 + i / 8] + 256 * bits_at(block + 66, i / 8 * 2, 2)];
      return {factor * (0.5 + bits_at(block + 74, i / 16 * 4, 4)) / 4,
              kIq2Sizes[one_of_eight(entry, i)] * sign_at(block + 34, i)};
    }
    case DType::IQ2_XS: {
      const uint32_t half = little_endian(block + 2 + i / 8 * 2, 2);
      return {
          factor * (0.5 + bits_at(block + 66, i / 16 * 4, 4)) / 4,
          kIq2Sizes[one_of_eight(kIq2XsCodebook.halves[half % 512], i)] * even_sign(half / 512, i)};
    }
    case DType::IQ2_XXS: {
      const uint8_t* both = block + 2 + 8 * unit;
      return {factor * (0.5 + bits_at(both + 4, 28, 4)) / 4,
              kIq2Sizes[one_of_eight(kIq2XxsCodebook.halves[both[eight]], i)] *
                  even_sign(bits_at(both + 4, 7 * eight, 7), i)};
    }
    case DType::IQ1_S: {
      const uint8_t* high = block + 34 + 2 * unit;
      const uint16_t entry =
          kIq1Codebook.halves[block[2 + i / 8] + 256 * bits_at(high, 3 * eight, 3)];
      return {factor * (2 * bits_at(high, 12, 3) + 1),
              one_of_eight(entry, i) - 1 + sign_at(high, 15) / 8};
    }
    case DType::IQ1_M:
      return iq1_m(block, i);
    default:
      throw std::logic_error("the tester lacks this format's definition");
  }
}

}  // namespace moemesh::cpu::definition
