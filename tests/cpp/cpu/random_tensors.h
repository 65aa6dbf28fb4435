#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "core/check.h"
#include "core/formats.h"
#include "moemesh/tensor.h"
#include "moemesh/weights.h"

namespace moemesh::test {

inline Tensor random_floats(const Shape& shape, std::mt19937& random, float spread = 1) {
  Tensor tensor = Tensor::empty(shape, DType::Float32);
  std::uniform_real_distribution<float> values(-spread, spread);
  std::generate_n(tensor.data<float>(), tensor.numel(), [&] { return values(random); });
  return tensor;
}

inline void fill_bytes(const Tensor& tensor, int64_t count, std::mt19937& random, int least,
                       int most) {
  std::generate_n(tensor.data<uint8_t>(), count,
                  [&] { return least + random() % (most - least + 1); });
}

/// Without an encoder: random bytes, but for the bits that would make a scale large.
inline Tensor random_blocks(const Shape& shape, DType format, std::mt19937& random) {
  Tensor weights = Tensor::empty(shape, format);
  fill_bytes(weights, weights.nbytes(), random, 0, 255);
  for (int64_t at = 0; at < weights.nbytes(); at += format_of(format).block_bytes) {
    uint8_t* block = weights.data<uint8_t>() + at;
    const auto set_exponent = [block](int byte) { block[byte] = (block[byte] & 0x8f) | 0x10; };
    if (format == DType::F8_E4M3 || format == DType::NVFP4) {
      for (int byte = 0; byte < (format == DType::NVFP4 ? 4 : 1); ++byte) block[byte] &= 0x9f;
    } else if (format == DType::IQ1_M) {
      set_exponent(55);
    } else if (format == DType::Q2_K) {
      set_exponent(81);
      set_exponent(83);
    } else {
      set_exponent(1);
    }
  }
  return weights;
}

/// Made by hand, for blocks of scales that quantize() never chooses.
inline Tensor random_scaled(const Shape& shape, DType format, std::mt19937& random) {
  Storage storage = usual_storage(format);
  if (format == DType::FP8_E4M3) storage.scale_block = {48, 64};
  if (is_float(*storage.scale_dtype)) storage.scale_dtype = DType::BFloat16;
  Tensor weights = Tensor::empty(shape, storage);
  const uint8_t finite = format == DType::FP8_E4M3 ? 0xbf : 0xff;
  std::generate_n(weights.data<uint8_t>(), storage.value_bytes(shape),
                  [&] { return random() & finite; });
  for (const Side which : kSides) {
    const Tensor& side = weights.side(which);
    if (!side.defined()) continue;
    if (is_float(side.dtype())) side.copy_from(random_floats(side.shape(), random, 0x1p-4F));
    if (side.dtype() == DType::UInt8) fill_bytes(side, side.numel(), random, 122, 125);
    if (side.dtype() == DType::F8_E4M3) fill_bytes(side, side.numel(), random, 0x28, 0x40);
    if (which == Side::ZeroPoints) fill_bytes(side, side.numel(), random, 0, 15);
    if (which != Side::ColumnGroups) continue;
    std::generate_n(side.data<int32_t>(), side.numel(),
                    [&] { return random() % storage.scale_groups; });
  }
  return weights;
}

inline Tensor random_weights(const Shape& shape, DType format, std::mt19937& random) {
  if (format_of(format).kind == FormatKind::ScalesApart)
    return random_scaled(shape, format, random);
  return has_encoder(format) ? quantize(random_floats(shape, random), format)
                             : random_blocks(shape, format, random);
}

/// Ragged sizes, as far as a format allows them.
inline int64_t rows_for(DType format, int64_t rows) {
  return round_up(rows, format_of(format).block_rows);
}
inline int64_t depth_for(DType format, int64_t depth) {
  return round_up(depth, format_of(format).block_values * format_of(format).block_rows);
}

inline std::vector<DType> weight_formats() {
  std::vector<DType> formats;
  for (const Format& format : kFormats) {
    if (is_weight_format(format.dtype)) formats.push_back(format.dtype);
  }
  return formats;
}

inline bool same_bits(const Tensor& left, const Tensor& right) {
  return left.shape() == right.shape() &&
         std::memcmp(left.contiguous().bytes(), right.contiguous().bytes(), left.nbytes()) == 0;
}

}  // namespace moemesh::test
