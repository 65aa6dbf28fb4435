// softmax, rms_norm and topk, and their gradients. Each moves its axis to the end and then works
// row by row, so a row's result does not depend on the threads or on the other rows.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/registry.h"
#include "cpu/gemm/selection.h"
#include "cpu/ops/evaluate.h"

namespace moemesh::cpu {
namespace {

Tensor with_axis_last(const Tensor& tensor, int64_t axis) {
  return tensor.swap_dims(static_cast<int>(axis), -1);
}

using Rows = std::array<const float*, 2>;

/// Calls visit(a row of each input, that of `out`, a frame). They may differ in their last dim
/// only. `second` may be none.
template <class Visit>
void for_each_row(Plan& plan, const Tensor& first, const Tensor& second, const Tensor& out,
                  const Visit& visit) {
  if (out.numel() == 0) return;
  const std::array inputs{Flat(first), Flat(second)};
  const Flat results(out);
  const int64_t length = first.size(-1);
  const int64_t second_length = second.defined() ? second.size(-1) : 0;
  const int64_t out_length = out.size(-1);
  plan_pieces(plan, out.numel() / out_length, length, [=](Range rows, Worker& worker) {
    Scratch::Frame frame(worker.scratch());
    Rows next{inputs[0].read(frame, {rows.begin * length, rows.end * length})};
    if (inputs[1].present()) {
      next[1] = inputs[1].read(frame, {rows.begin * second_length, rows.end * second_length});
    }
    results.write(frame, {rows.begin * out_length, rows.end * out_length}, [&](float* values) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        Scratch::Frame own(frame.scratch());
        visit(next, values + row * out_length, own);
        next = {next[0] + length, next[1] + second_length};
      }
    });
  });
}

/// A float32 running sum would stop growing on a long row.
double dot_of_rows(const float* left, const float* right, int64_t length) {
  int64_t first = length / kDepthUnit * kDepthUnit;
  double total = row_kernels().wide_dot(left, right, first);
  for (; first < length; ++first) total += double{left[first]} * right[first];
  return total;
}

void softmax_of_row(const float* row, int64_t length, float* results) {
  const float largest = *std::max_element(row, row + length);
  std::transform(row, row + length, results, [&](float x) { return std::exp(x - largest); });
  const auto total = static_cast<float>(std::accumulate(results, results + length, 0.0));
  std::transform(results, results + length, results, [&](float x) { return x / total; });
}

void plan_softmax(Plan& plan, const Tensor& x, int64_t axis, const Tensor& out) {
  const int64_t length = x.size(static_cast<int>(axis));
  for_each_row(plan, with_axis_last(x, axis), {}, with_axis_last(out, axis),
               [=](Rows rows, float* results, Scratch::Frame&) {
                 softmax_of_row(rows[0], length, results);
               });
}

void plan_softmax_grad(Plan& plan, const Tensor& x, const Tensor& out_grad, int64_t axis,
                       const Tensor& x_grad) {
  const int64_t length = x.size(static_cast<int>(axis));
  const auto of_row = [=](Rows rows, float* results, Scratch::Frame&) {
    const auto [values, grads] = rows;
    softmax_of_row(values, length, results);
    const double mean_grad = dot_of_rows(results, grads, length);
    for (int64_t index = 0; index < length; ++index) {
      results[index] = static_cast<float>(results[index] * (grads[index] - mean_grad));
    }
  };
  for_each_row(plan, with_axis_last(x, axis), with_axis_last(out_grad, axis),
               with_axis_last(x_grad, axis), of_row);
}

/// What rms_norm multiplies a row by.
double inverse_rms(const float* row, int64_t length, float epsilon) {
  return 1 / std::sqrt(dot_of_rows(row, row, length) / static_cast<double>(length) + epsilon);
}

/// As dense floats, which a stage makes once unless they are that already.
Flat weights_or_ones(Plan& plan, const Tensor& weight, int64_t length) {
  if (weight.defined() && weight.dtype() == DType::Float32 && weight.is_contiguous()) {
    return Flat(weight);
  }
  const Tensor floats = plan.tensor({length}, DType::Float32);
  if (weight.defined()) {
    plan.copy(floats, weight);
  } else {
    plan.step([=] { std::fill_n(floats.data<float>(), length, 1.0F); });
  }
  return Flat(floats);
}

void plan_rms_norm(Plan& plan, const Tensor& x, const Tensor& weight, float epsilon,
                   const Tensor& out) {
  const int64_t length = x.size(-1);
  const Flat all_weights = weights_or_ones(plan, weight, length);
  for_each_row(plan, x, {}, out, [=](Rows rows, float* results, Scratch::Frame& frame) {
    const float* weights = all_weights.read(frame, {0, length});
    const double factor = inverse_rms(rows[0], length, epsilon);
    const int64_t whole = length / kDepthUnit * kDepthUnit;
    row_kernels().normalize(rows[0], factor, weights, whole, results);
    for (int64_t index = whole; index < length; ++index) {
      results[index] = static_cast<float>(rows[0][index] * factor * weights[index]);
    }
  });
}

float norm_weight_grad(float x, float factor, float out_grad) { return x * factor * out_grad; }

void plan_rms_norm_grad(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& out_grad,
                        float epsilon, const Tensor& x_grad, const Tensor& weight_grad) {
  const int64_t length = x.size(-1);
  if (length == 0) return;
  const Flat all_weights = weights_or_ones(plan, weight, length);
  for_each_row(plan, x, out_grad, x_grad, [=](Rows rows, float* results, Scratch::Frame& frame) {
    const float* weights = all_weights.read(frame, {0, length});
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
  const Tensor factors = plan.tensor(shape, DType::Float32);
  for_each_row(plan, x, {}, factors, [=](Rows rows, float* factor, Scratch::Frame&) {
    *factor = static_cast<float>(inverse_rms(rows[0], length, epsilon));
  });
  evaluate(plan, for_each_value<norm_weight_grad>, {x, factors, out_grad}, x.shape(), weight_grad);
}

/// Puts the places of the k largest values of `row` at the front of `order`.
void rank_row(const float* row, int64_t k, std::span<int64_t> order) {
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + k, order.end(), [row](int64_t a, int64_t b) {
    if (std::isnan(row[a]) != std::isnan(row[b])) return std::isnan(row[a]);
    return row[a] > row[b] || (!(row[a] < row[b]) && a < b);
  });
}

void plan_topk(Plan& plan, const Tensor& x, int64_t k, int64_t axis, const Tensor& values,
               const Tensor& indices) {
  if (values.numel() == 0) return;
  const int64_t length = x.size(static_cast<int>(axis));
  const Flat source(with_axis_last(x, axis));
  const Flat best(with_axis_last(values, axis));
  const Flat places(with_axis_last(indices, axis), DType::Int64);
  plan_pieces(plan, values.numel() / k, length, [=](Range rows, Worker& worker) {
    Scratch::Frame frame(worker.scratch());
    const float* all = source.read(frame, {rows.begin * length, rows.end * length});
    const auto order = frame.span<int64_t>(length);
    const Range chosen{rows.begin * k, rows.end * k};
    places.write<int64_t>(frame, chosen, [&](int64_t* ranked) {
      best.write(frame, chosen, [&](float* results) {
        for (int64_t index = 0; index < rows.size(); ++index) {
          const float* row = all + index * length;
          rank_row(row, k, order);
          std::copy_n(order.begin(), k, ranked + index * k);
          for (int64_t rank = 0; rank < k; ++rank) results[index * k + rank] = row[order[rank]];
        }
      });
    });
  });
}

void plan_topk_grad(Plan& plan, const Tensor& x, const Tensor& out_grad, int64_t k, int64_t axis,
                    const Tensor& x_grad) {
  const int64_t length = x.size(static_cast<int>(axis));
  const auto of_row = [=](Rows rows, float* results, Scratch::Frame& frame) {
    const auto order = frame.span<int64_t>(length);
    rank_row(rows[0], k, order);
    std::fill_n(results, length, 0.0F);
    for (int64_t rank = 0; rank < k; ++rank) results[order[rank]] = rows[1][rank];
  };
  for_each_row(plan, with_axis_last(x, axis), with_axis_last(out_grad, axis),
               with_axis_last(x_grad, axis), of_row);
}

const RegisterKernel<kernel::Softmax> kSoftmaxKernel({.plan = plan_softmax});
const RegisterKernel<kernel::RmsNorm> kRmsNormKernel({.plan = plan_rms_norm});
const RegisterKernel<kernel::Topk> kTopkKernel({.plan = plan_topk});
const RegisterKernel<kernel::SoftmaxGrad> kSoftmaxGradKernel({.plan = plan_softmax_grad});
const RegisterKernel<kernel::RmsNormGrad> kRmsNormGradKernel({.plan = plan_rms_norm_grad});
const RegisterKernel<kernel::TopkGrad> kTopkGradKernel({.plan = plan_topk_grad});

}  // namespace
}  // namespace moemesh::cpu
