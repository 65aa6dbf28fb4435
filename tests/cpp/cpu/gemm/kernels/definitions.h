#pragma once

#include <cstdint>

#include "moemesh/dtype.h"

// The formats as their specifications define them, one value at a time and in double precision.
namespace moemesh::cpu::definition {

/// A binary floating-point format with a sign, subnormals, infinities and NaN.
struct Binary {
  int exponent_bits;
  int fraction_bits;

  [[nodiscard]] double decode(uint32_t bits) const;
  /// To the nearest value of the format; ties go to the even one.
  [[nodiscard]] double round(double value) const;
  [[nodiscard]] uint32_t encode(double value) const;
};
inline constexpr Binary kFloat32{8, 23};
inline constexpr Binary kFloat16{5, 10};
inline constexpr Binary kBFloat16{8, 7};

/// A weight is scale * code + offset.
struct Weight {
  double scale;
  double code;
  double offset = 0;

  [[nodiscard]] double value() const { return scale * code + offset; }
};

/// Value `index` of a block. Formats that hold their own scales ignore the last two.
Weight decode(DType format, const uint8_t* block, int index, double scale_apart, double zero_point);

/// The same for the IQ formats below 4 bits.
Weight decode_from_codebook(DType format, const uint8_t* block, int index);

double e4m3(uint8_t byte);
uint32_t little_endian(const uint8_t* bytes, int count);

/// Sets the block's floating-point fields to about `value`. Every other byte may hold anything.
void set_scales(DType format, uint8_t* block, double value);

}  // namespace moemesh::cpu::definition
