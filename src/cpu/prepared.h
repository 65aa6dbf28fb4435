#pragma once

#include "cpu/float_rows.h"
#include "cpu/product.h"
#include "cpu/scratch.h"

namespace moemesh::cpu {

/// What a call's workspace may hold. Longer inputs are worked through in rounds.
inline constexpr int64_t kWorkspaceBytes = int64_t{160} << 20;

/// The size of the fewest even rounds in which `tokens` fit the workspace.
inline int64_t tokens_per_round(int64_t tokens, int64_t bytes_per_token) {
  const int64_t most = std::max<int64_t>(kWorkspaceBytes / bytes_per_token, 1);
  return ceil_div(tokens, ceil_div(tokens, most));
}

/// Rows of activations in the form that one kernel reads.
struct PreparedRows {
  PreparedRows(const GemmKernel& gemm, int64_t width)
      : kernel(gemm), stride(spread_row_bytes(prepared_bytes(gemm, width))) {}

  [[nodiscard]] std::byte* row(int64_t index) const { return data + index * stride; }

  /// `cols` are whole units.
  void write(int64_t index, Range cols, const float* values) const {
    kernel.prepare(values, cols.size(), row(index) + prepared_bytes(kernel, cols.begin));
  }

  /// Rows `indices` become those of `source` that lie `source_offset` further on.
  void fill(Range indices, const FloatRows& source, int64_t source_offset) const {
    thread_local Scratch scratch;
    auto* values = scratch.reserve<float>(padded(source.cols()));
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      source.read(source_offset + index, 0, source.cols(), values);
      write(index, {0, padded(source.cols())}, values);
    }
  }

  /// Multiplies the rows that `index_of` gives for each of `count` tokens.
  template <class IndexOf>
  void multiply_by(const Matrix& weights, Range rows, int64_t count, IndexOf index_of, float* out,
                   int64_t out_stride) const {
    thread_local Scratch scratch;
    auto* tokens = scratch.reserve<const std::byte*>(count);
    for (int64_t token = 0; token < count; ++token) tokens[token] = row(index_of(token));
    multiply({weights, kernel, rows, {tokens, static_cast<size_t>(count)}, out, out_stride});
  }

  const GemmKernel& kernel;
  int64_t stride;
  std::byte* data = nullptr;
};

/// The floats from one row of outputs to the next.
constexpr int64_t output_stride(int64_t count) { return spread_row_bytes(4 * padded(count)) / 4; }

}  // namespace moemesh::cpu
