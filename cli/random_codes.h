// Random weights in the formats that have no encoder.
#pragma once

#include <moemesh/tensor.h>

#include <random>

namespace moemesh::cli {

/// Of contiguous float32 values.
float root_mean_square(const Tensor& values);

/// Finite values of about one size, which may be any.
Tensor random_codes(const Shape& shape, DType format, std::mt19937_64& random);

}  // namespace moemesh::cli
