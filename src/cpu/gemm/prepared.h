#pragma once

#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/product.h"
#include "cpu/gemm/tasks.h"

namespace moemesh::cpu {

/// What a call's workspace may hold. Longer inputs are worked through in rounds.
inline constexpr int64_t kWorkspaceBytes = int64_t{160} << 20;

/// The size of the fewest even rounds in which `tokens` fit the workspace.
inline int64_t tokens_per_round(int64_t tokens, int64_t bytes_per_token) {
  const int64_t most = std::max<int64_t>(kWorkspaceBytes / bytes_per_token, 1);
  return tokens <= most ? tokens : ceil_div(tokens, ceil_div(tokens, most));
}

/// The floats from one row of outputs to the next.
constexpr int64_t output_stride(int64_t count) { return spread_row_bytes(4 * padded(count)) / 4; }

/// Rows of float32 that a plan's stages share.
struct SumRows {
  SumRows() = default;
  SumRows(Plan& plan, int64_t rows, int64_t row_stride)
      : data(plan.take<float>(rows * row_stride)), stride(row_stride) {}

  [[nodiscard]] float* row(int64_t index) const { return data.get() + index * stride; }
  [[nodiscard]] Sums from(int64_t first_row, int64_t first_col) const {
    return {row(first_row) + first_col, stride};
  }

  Address<float> data;
  int64_t stride = 0;
};

/// Rows of activations in the form that one kernel reads.
struct PreparedRows {
  PreparedRows(const GemmKernel& gemm, int64_t width, Arithmetic arithmetic)
      : kernel(gemm),
        stride(spread_row_bytes(prepared_bytes(gemm.input, width))),
        batch_invariant(arithmetic.batch_invariant) {}

  void reserve(Plan& plan, int64_t rows) { data = plan.take(rows * stride); }
  [[nodiscard]] std::byte* row(int64_t index) const { return data.get() + index * stride; }

  /// `cols` are whole units.
  void write(int64_t index, Range cols, const float* values) const {
    kernel.input.prepare(values, cols.size(),
                         row(index) + prepared_bytes(kernel.input, cols.begin));
  }

  /// Rows `indices` become those of `source` that lie `source_offset` further on.
  void fill(Scratch& scratch, Range indices, const FloatRows& source, int64_t source_offset) const {
    Scratch::Frame frame(scratch);
    auto* values = frame.take<float>(padded(source.cols()));
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      source.read(source_offset + index, 0, source.cols(), values);
      write(index, {0, padded(source.cols())}, values);
    }
  }

  /// Multiplies the rows that `index_of` gives for each of `count` tokens.
  template <class IndexOf>
  void multiply_by(Scratch& scratch, const Matrix& weights, Range rows, int64_t count,
                   IndexOf index_of, Sums out, const float* factors = nullptr) const {
    Scratch::Frame frame(scratch);
    const auto tokens = frame.span<const std::byte*>(count);
    for (int64_t token = 0; token < count; ++token) tokens[token] = row(index_of(token));
    multiply(scratch, {weights, kernel, rows, tokens, out, factors, batch_invariant});
  }

  /// The same for each of `places`, from row input_of(place) into row output_of(place) of `out`.
  template <class InputOf, class OutputOf>
  void multiply_into(Scratch& scratch, const Matrix& weights, Range rows, Range places,
                     InputOf input_of, const FloatRows& out, OutputOf output_of) const {
    Scratch::Frame frame(scratch);
    const int64_t sums_stride = output_stride(rows.size());
    const Sums sums{take_task_sums(frame, places.size() * sums_stride), sums_stride};
    multiply_by(
        scratch, weights, rows, places.size(),
        [&](int64_t token) { return input_of(places.begin + token); }, sums);
    for (int64_t token = 0; token < places.size(); ++token) {
      out.write(output_of(places.begin + token), rows.begin,
                std::min(rows.end, out.cols()) - rows.begin, sums.row(token));
    }
  }

  const GemmKernel& kernel;
  int64_t stride;
  bool batch_invariant;
  Address<> data;
};

}  // namespace moemesh::cpu
