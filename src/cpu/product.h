#pragma once

#include <span>

#include "cpu/kernels/contract.h"
#include "cpu/matrix.h"

namespace moemesh::cpu {

/// Some rows of one matrix times a batch of tokens: the work of one task, on one thread.
struct Product {
  const Matrix& weights;
  const GemmKernel& kernel;
  Range rows;                                ///< whole panels
  std::span<const std::byte* const> tokens;  ///< as kernel.prepare wrote them
  float* out;                                ///< [tokens][rows], from the first of `rows`
  int64_t out_stride;
};

/// Cuts the product into pieces that fit the caches and runs the kernel's tiles over them. All the
/// while it prefetches what comes next, as one steady stream, which memory serves fastest.
void multiply(const Product& product);

/// The bytes that `kernel` makes of `count` activations.
constexpr int64_t prepared_bytes(const GemmKernel& kernel, int64_t count) {
  return (count + kDepthUnit - 1) / kDepthUnit * kernel.prepared_unit_bytes;
}

}  // namespace moemesh::cpu
