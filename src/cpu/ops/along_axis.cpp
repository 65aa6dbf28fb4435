// softmax, topk and sum. Each moves its axes to the end and then works row by row, so a row's
// result does not depend on the threads or on the other rows.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/registry.h"
#include "cpu/ops/pieces.h"

namespace moemesh::cpu {
namespace {

Tensor with_axis_last(const Tensor& tensor, int64_t axis) {
  return tensor.swap_dims(static_cast<int>(axis), -1);
}

/// A float32 running sum would stop growing on a long row.
double sum_of_row(const float* row, int64_t length) {
  return std::accumulate(row, row + length, 0.0);
}

void softmax_of_row(const float* row, int64_t length, float* results) {
  const float largest = *std::max_element(row, row + length);
  std::transform(row, row + length, results, [&](float x) { return std::exp(x - largest); });
  const auto total = static_cast<float>(sum_of_row(results, length));
  std::transform(results, results + length, results, [&](float x) { return x / total; });
}

void run_softmax(const Tensor& x, int64_t axis, const Tensor& out) {
  const Tensor rows = with_axis_last(x, axis);
  const int64_t length = rows.size(-1);
  for_each_piece(rows.dims(), rows.ndim() - 1, [&](const Piece& piece, Scratch::Frame& frame) {
    const Tensor values = as_floats(frame, piece.of(rows));
    write_floats(frame, piece.of(with_axis_last(out, axis)), [&](float* results) {
      for (int64_t start = 0, end = values.numel(); start < end; start += length) {
        softmax_of_row(values.data<float>() + start, length, results + start);
      }
    });
  });
}

/// Puts the places of the k largest values of `row` at the front of `order`.
void rank_row(const float* row, int64_t k, std::span<int64_t> order) {
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + k, order.end(), [row](int64_t a, int64_t b) {
    if (std::isnan(row[a]) != std::isnan(row[b])) return std::isnan(row[a]);
    return row[a] > row[b] || (!(row[a] < row[b]) && a < b);
  });
}

void run_topk(const Tensor& x, int64_t k, int64_t axis, const Tensor& values,
              const Tensor& indices) {
  if (values.numel() == 0) return;
  const Tensor rows = with_axis_last(x, axis);
  const int64_t length = rows.size(-1);
  for_each_piece(rows.dims(), rows.ndim() - 1, [&](const Piece& piece, Scratch::Frame& frame) {
    const Tensor source = as_floats(frame, piece.of(rows));
    const Tensor piece_indices = piece.of(with_axis_last(indices, axis));
    const Tensor places = frame.tensor(piece_indices.dims(), DType::Int64);
    const auto order = frame.span<int64_t>(length);
    write_floats(frame, piece.of(with_axis_last(values, axis)), [&](float* results) {
      for (int64_t index = 0, count = source.numel() / length; index < count; ++index) {
        const float* row = source.data<float>() + index * length;
        rank_row(row, k, order);
        std::copy_n(order.begin(), k, places.data<int64_t>() + index * k);
        for (int64_t rank = 0; rank < k; ++rank) results[index * k + rank] = row[order[rank]];
      }
    });
    piece_indices.copy_from(places);
  });
}

void run_sum(const Tensor& x, const std::vector<int64_t>& axis, bool /*keepdim*/,
             const Tensor& out) {
  const auto is_kept = [&](int64_t dim) {
    const auto names_dim = [&](int64_t named) { return named == dim || named + x.ndim() == dim; };
    return !axis.empty() && std::none_of(axis.begin(), axis.end(), names_dim);
  };
  Dims order;
  size_t kept = 0;
  for (int dim = 0; dim < x.ndim(); ++dim) order.insert_at(is_kept(dim) ? kept++ : dim, dim);
  const Tensor rows = permuted(x, order);
  const Tensor totals = out.reshaped(Dims(rows.dims().begin(), rows.dims().begin() + kept));
  if (totals.numel() == 0) return;
  const int64_t length = rows.numel() / totals.numel();
  for_each_piece(rows.dims(), totals.ndim(), [&](const Piece& piece, Scratch::Frame& frame) {
    const Tensor values = as_floats(frame, piece.of(rows));
    const Tensor piece_totals = piece.of(totals);
    write_floats(frame, piece_totals, [&](float* results) {
      for (int64_t row = 0, count = piece_totals.numel(); row < count; ++row) {
        results[row] = static_cast<float>(sum_of_row(values.data<float>() + row * length, length));
      }
    });
  });
}

const RegisterKernel<kernel::Softmax> kSoftmaxKernel({.run = run_softmax, .strided_outputs = true});
const RegisterKernel<kernel::Topk> kTopkKernel({.run = run_topk, .strided_outputs = true});
const RegisterKernel<kernel::Sum> kSumKernel({.run = run_sum});

}  // namespace
}  // namespace moemesh::cpu
