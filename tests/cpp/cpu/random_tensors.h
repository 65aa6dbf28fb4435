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

inline Tensor random_weights(const Shape& shape, DType format, std::mt19937& random) {
  if (format_of(format).kind != FormatKind::ScalesApart) {
    return quantize(random_floats(shape, random), format);
  }
  // Made by hand, for blocks of scales that quantize() never chooses.
  const Tensor weights = Tensor::empty(shape, format);
  const uint8_t finite = format == DType::FP8_E4M3 ? 0xbf : 0xff;
  std::generate_n(weights.data<uint8_t>(), weights.nbytes(), [&] { return random() & finite; });
  const ScaleBlock block = format == DType::FP8_E4M3 ? ScaleBlock{48, 64} : ScaleBlock{1, 32};
  Shape scales_shape = shape;
  scales_shape[shape.size() - 2] = ceil_div(shape[shape.size() - 2], block.rows);
  scales_shape.back() = ceil_div(shape.back(), block.cols);
  if (format != DType::MXFP4_HF) {
    return weights.with_scales(random_floats(scales_shape, random).to(DType::BFloat16), block);
  }
  const Tensor exponents = Tensor::empty(scales_shape, DType::UInt8);
  std::generate_n(exponents.data<uint8_t>(), exponents.numel(), [&] { return 122 + random() % 4; });
  return weights.with_scales(exponents, block);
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
