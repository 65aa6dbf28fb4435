// softmax, rms_norm and topk, and their gradients. Each moves its axis to the end and then works
// row by row, so a row's result does not depend on the threads or on the other rows.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/registry.h"
#include "cpu/ops/evaluate.h"

namespace moemesh::cpu {
namespace {

Tensor with_axis_last(const Tensor& tensor, int64_t axis) {
  return tensor.swap_dims(static_cast<int>(axis), -1);
}

using Rows = std::array<const float*, 2>;

/// Calls visit(a row of each input, that of `out`, a frame). They may differ in their last dim
/// only.
template <class Visit>
void for_each_row(Team& team, std::initializer_list<Tensor> inputs, const Tensor& out,
                  const Visit& visit) {
  if (out.numel() == 0) return;
  const Dims& shape = inputs.begin()->shape();
  for_each_piece(team, shape, out.ndim() - 1, [&](const Piece& piece, Scratch::Frame& frame) {
    Rows rows{};
    std::array<int64_t, 2> lengths{};
    for (size_t index = 0; index < inputs.size(); ++index) {
      rows.at(index) = as_floats(frame, piece.of(inputs.begin()[index])).data<float>();
      lengths.at(index) = inputs.begin()[index].size(-1);
    }
    const Tensor part = piece.of(out);
    write_floats(frame, part, [&](float* results) {
      for (int64_t row = 0, count = part.numel() / part.size(-1); row < count; ++row) {
        Scratch::Frame own(frame.scratch());
        visit(Rows{rows[0] + row * lengths[0], rows[1] + row * lengths[1]},
              results + row * part.size(-1), own);
      }
    });
  });
}

/// A float32 running sum would stop growing on a long row.
double dot_of_rows(const float* left, const float* right, int64_t length) {
  double total = 0;
  for (int64_t index = 0; index < length; ++index) total += double{left[index]} * right[index];
  return total;
}

void softmax_of_row(const float* row, int64_t length, float* results) {
  const float largest = *std::max_element(row, row + length);
  std::transform(row, row + length, results, [&](float x) { return std::exp(x - largest); });
  const auto total = static_cast<float>(std::accumulate(results, results + length, 0.0));
  std::transform(results, results + length, results, [&](float x) { return x / total; });
}

void run_softmax(const Tensor& x, int64_t axis, const Tensor& out) {
  const int64_t length = x.size(static_cast<int>(axis));
  Team team;
  for_each_row(team, {with_axis_last(x, axis)}, with_axis_last(out, axis),
               [&](Rows rows, float* results, Scratch::Frame&) {
                 softmax_of_row(rows[0], length, results);
               });
}

void run_softmax_grad(const Tensor& x, const Tensor& out_grad, int64_t axis, const Tensor& x_grad) {
  const int64_t length = x.size(static_cast<int>(axis));
  const auto of_row = [&](Rows rows, float* results, Scratch::Frame&) {
    const auto [values, grads] = rows;
    softmax_of_row(values, length, results);
    const double mean_grad = dot_of_rows(results, grads, length);
    for (int64_t index = 0; index < length; ++index) {
      results[index] = static_cast<float>(results[index] * (grads[index] - mean_grad));
    }
  };
  Team team;
  for_each_row(team, {with_axis_last(x, axis), with_axis_last(out_grad, axis)},
               with_axis_last(x_grad, axis), of_row);
}

/// What rms_norm multiplies a row by.
double inverse_rms(const float* row, int64_t length, float epsilon) {
  return 1 / std::sqrt(dot_of_rows(row, row, length) / static_cast<double>(length) + epsilon);
}

const float* weights_or_ones(Scratch::Frame& frame, const Tensor& weight, int64_t length) {
  if (weight.defined()) return as_floats(frame, weight).data<float>();
  auto* ones = frame.take<float>(length);
  std::fill_n(ones, length, 1.0F);
  return ones;
}

void run_rms_norm(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& out) {
  const int64_t length = x.size(-1);
  Team team;
  Scratch::Frame frame(team.scratch());
  const float* weights = weights_or_ones(frame, weight, length);
  for_each_row(team, {x}, out, [&](Rows rows, float* results, Scratch::Frame&) {
    const double factor = inverse_rms(rows[0], length, epsilon);
    for (int64_t index = 0; index < length; ++index) {
      results[index] = static_cast<float>(rows[0][index] * factor * weights[index]);
    }
  });
}

float norm_weight_grad(float x, float factor, float out_grad) { return x * factor * out_grad; }

void run_rms_norm_grad(const Tensor& x, const Tensor& weight, const Tensor& out_grad, float epsilon,
                       const Tensor& x_grad, const Tensor& weight_grad) {
  const int64_t length = x.size(-1);
  if (length == 0) return;
  Team team;
  Scratch::Frame frame(team.scratch());
  const float* weights = weights_or_ones(frame, weight, length);
  for_each_row(team, {x, out_grad}, x_grad, [&](Rows rows, float* results, Scratch::Frame&) {
    const auto [values, grads] = rows;
    const double factor = inverse_rms(values, length, epsilon);
    for (int64_t index = 0; index < length; ++index) results[index] = grads[index] * weights[index];
    const double along_x =
        dot_of_rows(results, values, length) * factor * factor / static_cast<double>(length);
    for (int64_t index = 0; index < length; ++index) {
      results[index] = static_cast<float>(factor * (results[index] - along_x * values[index]));
    }
  });
  if (!weight_grad.defined()) return;
  Dims shape = x.shape();
  shape.back() = 1;
  const Tensor factors = frame.tensor(shape, DType::Float32);
  for_each_row(team, {x}, factors, [&](Rows rows, float* factor, Scratch::Frame&) {
    *factor = static_cast<float>(inverse_rms(rows[0], length, epsilon));
  });
  evaluate(team, for_each_value<norm_weight_grad>, {x, factors, out_grad}, x.shape(), weight_grad);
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
  for_each_piece(rows.shape(), rows.ndim() - 1, [&](const Piece& piece, Scratch::Frame& frame) {
    const Tensor source = as_floats(frame, piece.of(rows));
    const Tensor piece_indices = piece.of(with_axis_last(indices, axis));
    const Tensor places = frame.tensor(piece_indices.shape(), DType::Int64);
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

void run_topk_grad(const Tensor& x, const Tensor& out_grad, int64_t k, int64_t axis,
                   const Tensor& x_grad) {
  const int64_t length = x.size(static_cast<int>(axis));
  const auto of_row = [&](Rows rows, float* results, Scratch::Frame& frame) {
    const auto order = frame.span<int64_t>(length);
    rank_row(rows[0], k, order);
    std::fill_n(results, length, 0.0F);
    for (int64_t rank = 0; rank < k; ++rank) results[order[rank]] = rows[1][rank];
  };
  Team team;
  for_each_row(team, {with_axis_last(x, axis), with_axis_last(out_grad, axis)},
               with_axis_last(x_grad, axis), of_row);
}

const RegisterKernel<kernel::Softmax> kSoftmaxKernel({.run = run_softmax, .strided_outputs = true});
const RegisterKernel<kernel::RmsNorm> kRmsNormKernel({.run = run_rms_norm,
                                                      .strided_outputs = true});
const RegisterKernel<kernel::Topk> kTopkKernel({.run = run_topk, .strided_outputs = true});
const RegisterKernel<kernel::SoftmaxGrad> kSoftmaxGradKernel({.run = run_softmax_grad,
                                                              .strided_outputs = true});
const RegisterKernel<kernel::RmsNormGrad> kRmsNormGradKernel({.run = run_rms_norm_grad,
                                                              .strided_outputs = true});
const RegisterKernel<kernel::TopkGrad> kTopkGradKernel({.run = run_topk_grad,
                                                        .strided_outputs = true});

}  // namespace
}  // namespace moemesh::cpu
