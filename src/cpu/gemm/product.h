#pragma once

#include <algorithm>
#include <span>

#include "core/check.h"
#include "cpu/gemm/kernels/contract.h"
#include "cpu/gemm/matrix.h"

namespace moemesh::cpu {

/// Rows of float32 sums, one for each token.
struct Sums {
  float* data;
  int64_t stride;

  [[nodiscard]] float* row(int64_t token) const { return data + token * stride; }
  [[nodiscard]] Sums from_column(int64_t column) const { return {data + column, stride}; }
};

/// Some rows of one matrix times a batch of tokens: the work of one task, on one thread.
struct Product {
  const Matrix& weights;
  const GemmKernel& kernel;
  Range rows;                                ///< whole panels, or turned, whole blocks
  std::span<const std::byte* const> tokens;  ///< as kernel.input wrote them
  Sums out;                                  ///< from the first of `rows`
  const float* factors;                      ///< one for each token's sums, or null
  bool batch_invariant;
};

/// Cuts the product into pieces that fit the caches and runs the kernel's tiles over them. All the
/// while it prefetches what comes next, at a steady rate, which memory serves fastest.
/// A sum is finite if its value fits, even where the kernel's own terms do not.
void multiply(Scratch& scratch, const Product& product);

/// The size of the fewest equal parts of `total` that are multiples of `unit` and about `most`.
constexpr int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, std::max(most / unit, int64_t{1}) * unit)), unit);
}

/// Full tiles, except where that would leave a thin one for the end.
constexpr int64_t next_tile_tokens(const TileSet& tiles, int64_t left) {
  if (left <= tiles.most_tokens) return left;
  return std::clamp<int64_t>(left - tiles.least_tokens,
                             (std::min<int64_t>(left, 2 * tiles.most_tokens) + 1) / 2,
                             tiles.most_tokens);
}

/// An odd number of cache lines, so that neighbouring rows do not compete for one cache set.
constexpr int64_t spread_row_bytes(int64_t bytes) { return ((bytes + 63) / 64 | 1) * 64; }

/// The bytes that `count` activations take in `form`.
constexpr int64_t prepared_bytes(const ActivationForm& form, int64_t count) {
  // The usual unit is a constant, whose division is a shift.
  const bool is_usual = form.unit_values == kDepthUnit;
  return (is_usual ? ceil_div(count, kDepthUnit) : ceil_div(count, form.unit_values)) *
         form.unit_bytes;
}

}  // namespace moemesh::cpu
