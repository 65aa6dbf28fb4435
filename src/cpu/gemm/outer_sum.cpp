#include "cpu/gemm/outer_sum.h"

#include <cstring>
#include <functional>

#include "cpu/gemm/linear.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {
namespace {

/// Takes one stretch's sums in the place of FloatRows.
struct StretchSums {
  const FloatRows& out;
  Sums totals;
  bool is_first;
  bool is_last;

  [[nodiscard]] int64_t cols() const { return out.cols(); }
  void write(int64_t row, int64_t first, int64_t count, float* sums) const {
    if (!is_first) row_kernels().add_scaled(totals.row(row) + first, 1, padded(count), sums);
    if (is_last) return out.write(row, first, count, sums);
    std::copy_n(sums, padded(count), totals.row(row) + first);
  }
};

/// Columns `cols` of `source`, which is `depth` rows deep, become those rows of `target`.
void transpose_columns(Sums source, int64_t depth, Range cols, const PreparedRows& target) {
  const RepackFunction transpose = kernels_for(DType::Float32).repack_rows;
  alignas(64) std::byte square[kPanelRows][4 * kPanelRows];
  for (int64_t first = 0; first < depth; first += kPanelRows) {
    for (int64_t col = cols.begin; col < cols.end; col += kPanelRows) {
      transpose(reinterpret_cast<const std::byte*>(source.row(first) + col), 4 * source.stride,
                kPanelRows, square[0], {});
      for (int64_t index = 0; index < kPanelRows; ++index) {
        std::memcpy(target.row(col + index) + 4 * first, square[index], sizeof square[index]);
      }
    }
  }
}

}  // namespace

Sums take_stretch_rows(Scratch::Frame& frame, int64_t tokens, int64_t cols) {
  const int64_t stride = output_stride(cols);
  const Sums rows{frame.take<float>(padded(tokens) * stride), stride};
  std::fill(rows.row(tokens), rows.row(padded(tokens)), 0.0F);
  return rows;
}

OuterSum::OuterSum(Scratch::Frame& frame, const Tensor& out, int64_t tokens)
    : out_(out), rows_(out.defined() ? out.size(0) : 0), tokens_(tokens) {
  const int64_t stride = padded(out_.cols());
  totals_ = {frame.take<float>(tokens > kMostStretchTokens ? rows_ * stride : 0), stride};
}

// The tokens are the depth of a product: the left's columns stand for its activations, and the
// right's for its weights.
void OuterSum::add(Team& team, Range stretch, Sums left, Sums right) const {
  if (rows_ == 0 || out_.cols() == 0) return;
  const int64_t depth = padded(stretch.size());
  Scratch::Frame frame(team.scratch());
  PreparedRows columns(kernels_for(DType::Float32).exact, depth);
  columns.data = frame.take(padded(rows_) * columns.stride);
  for_chunks(team, padded(rows_) / kPanelRows, kPanelRows * depth, [&](Range panels, Team&) {
    transpose_columns(left, depth, {panels.begin * kPanelRows, panels.end * kPanelRows}, columns);
  });
  const Tensor right_columns =
      Tensor::view(right.data, {padded(out_.cols()), depth}, DType::Float32, {4, 4 * right.stride});
  Batches batches(frame, 1, rows_);
  batches.add(0, {0, rows_});
  multiply_batches(
      team, batches, depth, [&](int64_t) { return Matrix(right_columns); }, columns,
      std::identity(), StretchSums{out_, totals_, stretch.begin == 0, stretch.end == tokens_},
      std::identity());
}

}  // namespace moemesh::cpu
