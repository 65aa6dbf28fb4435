#pragma once

#include <cstdint>
#include <utility>

#include "core/formats.h"
#include "moemesh/tensor.h"

namespace moemesh {

/// Where the bytes of a strided view that is not empty begin and end, counted from its first value.
inline std::pair<int64_t, int64_t> spanned_bytes(const Tensor& tensor) {
  const Format& format = format_of(tensor.dtype());
  int64_t low = 0;
  int64_t high = format.block_bytes;
  for (int dim = 0; dim < tensor.ndim(); ++dim) {
    const int64_t steps = tensor.size(dim) / (dim == tensor.ndim() - 1 ? format.block_values : 1);
    (tensor.stride(dim) < 0 ? low : high) += (steps - 1) * tensor.stride(dim);
  }
  return {low, high};
}

}  // namespace moemesh
