#include "cpu/gemm/kernels/definitions.h"

#include <algorithm>
#include <cmath>

namespace moemesh::cpu::definition {
namespace {

constexpr double kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr double kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                           1,    13,   25,  38,  53,  69,  89,  113};

void put_little_endian(uint8_t* bytes, int count, uint32_t value) {
  for (int index = 0; index < count; ++index, value /= 256) bytes[index] = value % 256;
}

double half_at(const uint8_t* bytes) { return kFloat16.decode(little_endian(bytes, 2)); }
double with_sign(uint8_t byte) { return byte < 128 ? byte : byte - 256; }
int nibble(uint8_t byte, int high) { return high != 0 ? byte / 16 : byte % 16; }
/// Byte j holds values j and j + 16.
int split_nibble(const uint8_t* bytes, int i) { return nibble(bytes[i % 16], i / 16); }
/// Byte j holds values 2j and 2j + 1.
int paired_nibble(const uint8_t* bytes, int i) { return nibble(bytes[i / 2], i % 2); }
int five_bits(const uint8_t* qh, int i) {
  return split_nibble(qh + 4, i) + 16 * ((qh[i / 8] >> (i % 8)) & 1);
}

Weight k_quant(const uint8_t* block, int i, bool fifth_bit) {
  const int j = i / 32;
  const uint8_t* s = block + 4;
  const int scale = j < 4 ? s[j] % 64 : s[j + 4] % 16 + 16 * (s[j - 4] / 64);
  const int minimum = j < 4 ? s[j + 4] % 64 : s[j + 4] / 16 + 16 * (s[j] / 64);
  const uint8_t* qs = block + (fifth_bit ? 48 : 16);
  int code = nibble(qs[32 * (j / 2) + i % 32], j % 2);
  if (fifth_bit) code += 16 * ((block[16 + i % 32] >> j) & 1);
  return {half_at(block) * scale, 1.0 * code, -half_at(block + 2) * minimum};
}

Weight q2_k(const uint8_t* block, int i) {
  const int code = (block[16 + 32 * (i / 128) + i % 32] >> i % 128 / 32 * 2) % 4;
  return {half_at(block + 80) * nibble(block[i / 16], 0), 1.0 * code,
          -half_at(block + 82) * nibble(block[i / 16], 1)};
}

Weight nvfp4(const uint8_t* block, int i) {
  const uint8_t scale = block[i / 16];
  // ggml ignores the sign, reads 0x7f as 0, and has no NaN.
  const double size = scale == 0x7f ? 0 : scale == 0xff ? 480 : std::abs(e4m3(scale));
  return {size, kE2M1[nibble(block[4 + i / 16 * 8 + i % 8], i % 16 / 8)]};
}

Weight q3_k(const uint8_t* block, int i) {
  const int j = i / 16;
  const int scale = nibble(block[96 + j % 8], j / 8) + 16 * ((block[104 + j % 4] >> j / 4 * 2) % 4);
  const int low = (block[32 + 32 * (i / 128) + i % 32] >> i % 128 / 32 * 2) % 4;
  const bool negative = (block[i % 32] >> i / 32) % 2 == 0;
  return {half_at(block + 108) * (scale - 32), negative ? low - 4.0 : low};
}

Weight q6_k(const uint8_t* block, int i) {
  const int a = i / 128;
  const int c = i % 128 / 32;
  const int low = nibble(block[64 * a + 32 * (c % 2) + i % 32], c / 2);
  const int high = (block[128 + 32 * a + i % 32] >> (2 * c)) % 4;
  return {half_at(block + 208) * with_sign(block[192 + i / 16]), low + 16 * high - 32.0};
}

Weight iq4_xs(const uint8_t* block, int i) {
  const int j = i / 32;
  const uint32_t high = (little_endian(block + 2, 2) >> (2 * j)) % 4;
  return {half_at(block) * (paired_nibble(block + 4, j) + 16.0 * high - 32),
          kIq4[split_nibble(block + 8 + 16 * j, i % 32)]};
}

}  // namespace

uint32_t little_endian(const uint8_t* bytes, int count) {
  uint32_t value = 0;
  while (count-- > 0) value = value * 256 + bytes[count];
  return value;
}

double e4m3(uint8_t byte) {
  if (byte % 128 == 127) return NAN;
  const int exponent = byte / 8 % 16;
  const double size =
      exponent == 0 ? std::ldexp(byte % 8, -9) : std::ldexp(8 + byte % 8, exponent - 10);
  return byte < 128 ? size : -size;
}

double Binary::decode(uint32_t bits) const {
  const int top = (1 << exponent_bits) - 1;
  const int exponent = static_cast<int>(bits >> fraction_bits) & top;
  const uint32_t fraction = bits % (1U << fraction_bits);
  double size = std::ldexp(exponent == 0 ? fraction : fraction + (1U << fraction_bits),
                           std::max(exponent, 1) - top / 2 - fraction_bits);
  if (exponent == top) size = fraction == 0 ? INFINITY : NAN;
  return (bits >> (exponent_bits + fraction_bits)) != 0 ? -size : size;
}

double Binary::round(double value) const {
  if (value == 0 || !std::isfinite(value)) return value;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double step = std::ldexp(1, std::max(std::ilogb(value), 1 - bias) - fraction_bits);
  const double rounded = std::nearbyint(value / step) * step;
  return std::abs(rounded) >= std::ldexp(2, bias) ? value * INFINITY : rounded;
}

uint32_t Binary::encode(double value) const {
  const int top = (1 << exponent_bits) - 1;
  const uint32_t sign = std::signbit(value) ? 1U << (exponent_bits + fraction_bits) : 0;
  const double size = std::abs(round(value));
  if (size == 0) return sign;
  if (!std::isfinite(size)) return sign + (top << fraction_bits) + (std::isnan(size) ? 1 : 0);
  const int exponent = std::max(std::ilogb(size), 1 - top / 2);
  return sign + ((exponent + top / 2 - 1) << fraction_bits) +
         static_cast<uint32_t>(std::ldexp(size, fraction_bits - exponent));
}

Weight decode(DType format, const uint8_t* block, int i, double scale_apart, double zero_point) {
  switch (format) {
    case DType::Float32:
      return {kFloat32.decode(little_endian(block, 4)), 1};
    case DType::Float16:
      return {half_at(block), 1};
    case DType::BFloat16:
      return {kBFloat16.decode(little_endian(block, 2)), 1};
    case DType::Q8_0:
      return {half_at(block), with_sign(block[2 + i])};
    case DType::Q4_0:
      return {half_at(block), split_nibble(block + 2, i) - 8.0};
    case DType::Q4_1:
      return {half_at(block), 1.0 * split_nibble(block + 4, i), half_at(block + 2)};
    case DType::Q5_0:
      return {half_at(block), five_bits(block + 2, i) - 16.0};
    case DType::Q5_1:
      return {half_at(block), 1.0 * five_bits(block + 4, i), half_at(block + 2)};
    case DType::Q2_K:
      return q2_k(block, i);
    case DType::Q3_K:
      return q3_k(block, i);
    case DType::Q4_K:
      return k_quant(block, i, false);
    case DType::Q5_K:
      return k_quant(block, i, true);
    case DType::Q6_K:
      return q6_k(block, i);
    case DType::IQ4_NL:
      return {half_at(block), kIq4[split_nibble(block + 2, i)]};
    case DType::IQ4_XS:
      return iq4_xs(block, i);
    case DType::MXFP4:
      return {std::ldexp(1, block[0] - 127), kE2M1[split_nibble(block + 1, i)]};
    case DType::FP8_E4M3:
      return {scale_apart, e4m3(block[0])};
    case DType::NVFP4:
      return nvfp4(block, i);
    case DType::INT8_SCALED:
      return {scale_apart, with_sign(block[0])};
    case DType::INT4_ZP:
      return {scale_apart, 1.0 * paired_nibble(block, i), -scale_apart * zero_point};
    case DType::INT4_REORDERED:
      return {scale_apart, paired_nibble(block, i) - zero_point};
    case DType::NVFP4_HF:
    case DType::MXFP4_HF:
      return {scale_apart, kE2M1[paired_nibble(block, i)]};
    case DType::INT4_CT:
      return {scale_apart, paired_nibble(block, i) - 8.0};
    default:
      return decode_from_codebook(format, block, i);
  }
}

void set_scales(DType format, uint8_t* block, double value) {
  switch (format) {
    case DType::Float32:
      return put_little_endian(block, 4, kFloat32.encode(value));
    case DType::BFloat16:
      return put_little_endian(block, 2, kBFloat16.encode(value));
    case DType::Q4_1:
    case DType::Q5_1:
    case DType::Q4_K:
    case DType::Q5_K:
      put_little_endian(block + 2, 2, kFloat16.encode(-0.7 * value));
      return put_little_endian(block, 2, kFloat16.encode(value));
    case DType::Q2_K:
      put_little_endian(block + 82, 2, kFloat16.encode(-0.7 * value));
      return put_little_endian(block + 80, 2, kFloat16.encode(value));
    case DType::IQ1_M:
      for (int part = 0; part < 4; ++part) {
        uint8_t& byte = block[49 + 2 * part];
        byte = byte % 16 + (kFloat16.encode(value) >> 4 * part) % 16 * 16;
      }
      return;
    case DType::NVFP4:
      // Every byte is a finite scale, and a small value asks for the smallest exponent.
      for (int group = 0; std::abs(value) < 0x1p-9 && group < 4; ++group) block[group] %= 2;
      return;
    case DType::Q3_K:
      return put_little_endian(block + 108, 2, kFloat16.encode(value));
    case DType::Q6_K:
      return put_little_endian(block + 208, 2, kFloat16.encode(value));
    case DType::MXFP4:
      block[0] = std::isnormal(value) ? std::clamp(std::ilogb(value) + 127, 0, 254) : 0;
      return;
    case DType::FP8_E4M3:
    case DType::MXFP4_HF:
    case DType::NVFP4_HF:
    case DType::INT4_CT:
    case DType::INT4_ZP:
    case DType::INT4_REORDERED:
    case DType::INT8_SCALED:
      return;
    default:
      return put_little_endian(block, 2, kFloat16.encode(value));
  }
}

}  // namespace moemesh::cpu::definition
