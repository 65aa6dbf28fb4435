// One encoder for each block format: a fit from quantize_fit.h, then the format's bit layout.
#include "cpu/quantize/quantize_blocks.h"

#include <limits>

#include "core/check.h"
#include "core/half.h"
#include "cpu/quantize/quantize_fit.h"

namespace moemesh::cpu {
namespace fit {
namespace {

// ggml's levels, by Iwan Kawrakow; see NOTICE.
constexpr std::array<float, 16> kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                              1,    13,   25,  38,  53,  69,  89,  113};
constexpr std::array<float, 15> kFp4Levels = {-6,   -4, -3,   -2, -1.5F, -1, -0.5F, 0,
                                              0.5F, 1,  1.5F, 2,  3,     4,  6};
using Iq4 = Table<kIq4Levels>;
using Fp4 = Table<kFp4Levels>;
using Int4 = Integers<-8, 7>;

// Where to try a block's extreme value. The lowest level is the furthest from zero, and a scale may
// be negative, so most tries are near it.
constexpr std::array kInt3Reaches = {-4.0F, -4.4F, -3.7F, -3.4F, -3.0F};
constexpr std::array kInt4Reaches = {-8.0F, -8.4F, -7.6F, -7.2F};
constexpr std::array kInt5Reaches = {-16.0F, -16.4F, -15.6F, -15.2F};
constexpr std::array kInt6Reaches = {-32.0F, -32.4F, -31.7F, -31.4F, -31.1F,
                                     -30.8F, -30.4F, -30.0F, -29.5F, -29.0F};
constexpr std::array kIq4Reaches = {-127.0F, -134.0F, -120.0F, -112.0F, -104.0F,
                                    113.0F,  120.0F,  105.0F,  96.0F};

template <size_t N>
using Codes = std::array<uint8_t, N>;

/// Stores a scale as float16, and returns what was stored.
float put_half(uint8_t* field, float value) {
  uint16_t half = float_to_float16(value);
  if ((half & 0x7c00) == 0x7c00) {
    fail("quantize: array has a value too large for the format's float16 scales");
  }
  // Tiny scales have few bits. Rounding one down would cut off the block's largest values.
  if (std::abs(float16_to_float(half)) < 0.999F * std::abs(value)) ++half;
  std::memcpy(field, &half, sizeof half);
  return float16_to_float(half);
}

/// Byte j takes the low four bits of codes j and j + count.
void put_nibbles(uint8_t* field, const uint8_t* codes, int count) {
  for (int j = 0; j < count; ++j) field[j] = (codes[j] & 15) | (codes[j + count] & 15) << 4;
}

void put_adjacent_nibbles(uint8_t* field, const Codes<32>& codes) {
  for (int j = 0; j < 16; ++j) field[j] = codes[2 * j] | codes[2 * j + 1] << 4;
}

void put_five_bits(uint8_t* field, const Codes<32>& codes) {
  uint32_t high = 0;
  for (int i = 0; i < 32; ++i) high |= static_cast<uint32_t>(codes[i] >> 4) << i;
  std::memcpy(field, &high, sizeof high);
  put_nibbles(field + 4, codes.data(), 16);
}

template <class Grid>
Codes<32> codes_of(const float* values, Line line) {
  Codes<32> codes;
  nearest_codes<Grid>({values, 32}, line, codes.data());
  return codes;
}

/// Fits one scale to 32 values, and stores it at the start of the block.
template <class Grid>
Codes<32> scaled_codes(const float* values, std::span<const float> reaches, uint8_t* block) {
  return codes_of<Grid>(values, {put_half(block, best_scale<Grid>({values, 32}, reaches))});
}

void encode_q8_0(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  const float scale = put_half(block, std::abs(range_of({values, 32}).extreme()) / 127);
  const Codes<32> codes = codes_of<Integers<-127, 127>>(values, {scale});
  for (int i = 0; i < 32; ++i) block[2 + i] = static_cast<uint8_t>(codes[i] - 127);
}

void encode_q4_0(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  put_nibbles(block + 2, scaled_codes<Int4>(values, kInt4Reaches, block).data(), 16);
}

void encode_iq4_nl(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  put_nibbles(block + 2, scaled_codes<Iq4>(values, kIq4Reaches, block).data(), 16);
  // No level is zero, so a zero scale serves values that are too small for the smallest other one.
  if (std::abs(range_of({values, 32}).extreme()) < 0x1p-20F) put_half(block, 0);
}

void encode_q5_0(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  put_five_bits(block + 2, scaled_codes<Integers<-16, 15>>(values, kInt5Reaches, block));
}

/// Fits a scale and an offset to 32 values, and stores them at the start of the block.
template <class Grid>
Codes<32> offset_codes(const float* values, uint8_t* block) {
  const Line line = best_line<Grid>({values, 32}, std::numeric_limits<float>::max());
  return codes_of<Grid>(values, {put_half(block, line.scale), put_half(block + 2, line.offset)});
}

void encode_q4_1(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  put_nibbles(block + 4, offset_codes<Integers<0, 15>>(values, block).data(), 16);
}

void encode_q5_1(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  put_five_bits(block + 4, offset_codes<Integers<0, 31>>(values, block));
}

void encode_int4_ct(const float* values, uint8_t* block, uint8_t* scale) {
  const uint16_t stored = float_to_bfloat16(best_scale<Int4>({values, 32}, kInt4Reaches));
  std::memcpy(scale, &stored, sizeof stored);
  put_adjacent_nibbles(block, codes_of<Int4>(values, {bfloat16_to_float(stored)}));
}

/// The exponent that just holds the largest value, or the one below it, which cuts that value off
/// but has finer steps.
Codes<32> fp4_codes(const float* values, uint8_t* exponent) {
  // Errors are compared in units of the lower scale, where their squares cannot overflow.
  const auto largest = std::bit_cast<uint32_t>(range_of({values, 32}).extreme());
  const int lower = std::clamp(static_cast<int>(largest >> 23 & 0xff) - 2, 2, 252);
  const auto unit = std::bit_cast<float>(static_cast<uint32_t>(254 - lower) << 23);
  std::array<float, 32> scaled;
  for (int i = 0; i < 32; ++i) scaled[i] = values[i] * unit;
  const bool higher =
      lower < 252 && squared_error<Fp4>(scaled, {2}) < squared_error<Fp4>(scaled, {1});
  *exponent = static_cast<uint8_t>(lower + higher);
  Codes<32> codes = codes_of<Fp4>(scaled.data(), {higher ? 2.0F : 1.0F});
  for (uint8_t& code : codes) code = code < 7 ? 15 - code : code - 7;  // to sign and magnitude
  return codes;
}

void encode_mxfp4(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  put_nibbles(block + 1, fp4_codes(values, block).data(), 16);
}

void encode_mxfp4_hf(const float* values, uint8_t* block, uint8_t* scale) {
  put_adjacent_nibbles(block, fp4_codes(values, scale));
}

/// The whole numbers on both sides of value / unit, within the limits.
std::array<int, 2> neighbours(float value, float unit, float lowest, float highest) {
  const float below = std::floor(std::clamp(value * inverse(unit), lowest, highest - 1));
  return {static_cast<int>(below), static_cast<int>(below) + 1};
}

/// 256 values in Count groups, whose scales are multiples, from -Limit to Limit - 1, of the float16
/// that this stores at `unit_field`.
template <class Grid, size_t Count, int Limit>
std::array<int, Count> fit_scaled_groups(const float* values, std::span<const float> reaches,
                                         uint8_t* unit_field, Codes<256>& codes) {
  constexpr size_t kSize = 256 / Count;
  std::array<float, Count> scales;
  for (size_t j = 0; j < Count; ++j)
    scales[j] = best_scale<Grid>({values + j * kSize, kSize}, reaches);
  const float unit = put_half(unit_field, range_of(scales).extreme() / -Limit);

  std::array<int, Count> multiples;
  for (size_t j = 0; j < Count; ++j) {
    const Values group = {values + j * kSize, kSize};
    const auto line = [&](int multiple) { return Line{unit * static_cast<float>(multiple)}; };
    const auto [below, above] = neighbours(scales[j], unit, -Limit, Limit - 1);
    const bool up =
        squared_error<Grid>(group, line(above)) < squared_error<Grid>(group, line(below));
    multiples[j] = up ? above : below;
    nearest_codes<Grid>(group, line(multiples[j]), &codes[j * kSize]);
  }
  return multiples;
}

void encode_q3_k(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  Codes<256> codes;
  const auto scales =
      fit_scaled_groups<Integers<-4, 3>, 16, 32>(values, kInt3Reaches, block + 108, codes);
  std::memset(block, 0, 108);
  for (int i = 0; i < 256; ++i) {
    block[i % 32] |= (codes[i] >> 2) << i / 32;
    block[32 + i / 128 * 32 + i % 32] |= (codes[i] & 3) << 2 * (i / 32 % 4);
  }
  for (int j = 0; j < 16; ++j) {
    const int stored = scales[j] + 32;
    block[96 + j % 8] |= (stored & 15) << 4 * (j / 8);
    block[104 + j % 4] |= (stored >> 4) << 2 * (j / 4);
  }
}

void encode_q6_k(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  Codes<256> codes;
  const auto scales =
      fit_scaled_groups<Integers<-32, 31>, 16, 128>(values, kInt6Reaches, block + 208, codes);
  for (int j = 0; j < 16; ++j) block[192 + j] = static_cast<uint8_t>(scales[j]);
  for (int half = 0; half < 2; ++half) {
    const uint8_t* part = &codes[128 * half];
    put_nibbles(block + 64 * half, part, 64);
    for (int l = 0; l < 32; ++l) {
      block[128 + 32 * half + l] = part[l] >> 4 | (part[32 + l] >> 4) << 2 |
                                   (part[64 + l] >> 4) << 4 | (part[96 + l] >> 4) << 6;
    }
  }
}

void encode_iq4_xs(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  Codes<256> codes;
  const auto scales = fit_scaled_groups<Iq4, 8, 32>(values, kIq4Reaches, block, codes);
  std::memset(block + 2, 0, 6);
  for (int j = 0; j < 8; ++j) {
    const int stored = scales[j] + 32;
    block[2 + j / 4] |= (stored >> 4) << 2 * (j % 4);
    block[4 + j / 2] |= (stored & 15) << 4 * (j % 2);
    put_nibbles(block + 8 + 16 * j, &codes[32 * j], 16);
  }
}

/// The first 16 bytes of q4_k and q5_k: eight groups, each with a 6-bit scale and a 6-bit minimum.
template <class Grid>
Codes<256> fit_k_groups(const float* values, uint8_t* block) {
  std::array<Line, 8> lines;
  Line largest;
  for (size_t j = 0; j < 8; ++j) {
    lines[j] = best_line<Grid>({values + 32 * j, 32}, 0);
    largest = {std::max(largest.scale, lines[j].scale), std::max(largest.offset, -lines[j].offset)};
  }
  const Line unit = {put_half(block, largest.scale / 63),
                     -put_half(block + 2, largest.offset / 63)};
  const auto line = [&](int scale, int minimum) {
    return Line{unit.scale * static_cast<float>(scale), unit.offset * static_cast<float>(minimum)};
  };

  Codes<256> codes;
  std::array<int, 8> scales = {};
  std::array<int, 8> minimums = {};
  for (size_t j = 0; j < 8; ++j) {
    const Values group = {values + 32 * j, 32};
    float least = std::numeric_limits<float>::infinity();
    for (const int scale : neighbours(lines[j].scale, unit.scale, 0, 63)) {
      for (const int minimum : neighbours(lines[j].offset, unit.offset, 0, 63)) {
        if (const float error = squared_error<Grid>(group, line(scale, minimum)); error < least) {
          least = error;
          scales[j] = scale;
          minimums[j] = minimum;
        }
      }
    }
    nearest_codes<Grid>(group, line(scales[j], minimums[j]), &codes[32 * j]);
  }
  for (size_t j = 0; j < 4; ++j) {
    block[4 + j] = scales[j] | (scales[j + 4] >> 4) << 6;
    block[8 + j] = minimums[j] | (minimums[j + 4] >> 4) << 6;
    block[12 + j] = (scales[j + 4] & 15) | (minimums[j + 4] & 15) << 4;
  }
  return codes;
}

void put_k_nibbles(uint8_t* field, const Codes<256>& codes) {
  for (int pair = 0; pair < 4; ++pair) put_nibbles(field + 32 * pair, &codes[64 * pair], 32);
}

void encode_q4_k(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  put_k_nibbles(block + 16, fit_k_groups<Integers<0, 15>>(values, block));
}

void encode_q5_k(const float* values, uint8_t* block, uint8_t* /*scale*/) {
  const Codes<256> codes = fit_k_groups<Integers<0, 31>>(values, block);
  std::memset(block + 16, 0, 32);
  for (int i = 0; i < 256; ++i) block[16 + i % 32] |= (codes[i] >> 4) << i / 32;
  put_k_nibbles(block + 48, codes);
}

constexpr auto kEncoders = std::to_array<std::pair<DType, BlockEncoder>>({
    {DType::Q8_0, encode_q8_0},
    {DType::Q4_0, encode_q4_0},
    {DType::Q4_1, encode_q4_1},
    {DType::Q5_0, encode_q5_0},
    {DType::Q5_1, encode_q5_1},
    {DType::Q3_K, encode_q3_k},
    {DType::Q4_K, encode_q4_k},
    {DType::Q5_K, encode_q5_k},
    {DType::Q6_K, encode_q6_k},
    {DType::IQ4_NL, encode_iq4_nl},
    {DType::IQ4_XS, encode_iq4_xs},
    {DType::MXFP4, encode_mxfp4},
    {DType::MXFP4_HF, encode_mxfp4_hf},
    {DType::INT4_CT, encode_int4_ct},
});

}  // namespace
}  // namespace fit

BlockEncoder block_encoder(DType format) {
  for (const auto& [dtype, encoder] : fit::kEncoders) {
    if (dtype == format) return encoder;
  }
  return nullptr;
}

}  // namespace moemesh::cpu
