#pragma once

#include <cmath>
#include <vector>

#include "moemesh/tensor.h"

namespace moemesh {

inline Tensor wave(const Shape& shape) {
  Tensor x = Tensor::empty(shape, DType::Float32);
  for (int64_t at = 0; at < x.numel(); ++at) x.data<float>()[at] = std::sin(static_cast<float>(at));
  return x;
}

inline std::vector<float> floats_of(const Tensor& y) {
  return {y.data<float>(), y.data<float>() + y.numel()};
}

}  // namespace moemesh
