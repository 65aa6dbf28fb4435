// matmul and its gradient, as batches of cpu::linear.
#include <algorithm>

#include "core/check.h"
#include "core/registry.h"
#include "core/views.h"
#include "cpu/gemm/linear.h"
#include "cpu/ops/evaluate.h"

namespace moemesh::cpu {
namespace {

/// An operand as [..., rows, summed]. A vector is one row.
Tensor with_summed_dim_last(const Tensor& operand, bool is_last) {
  if (operand.ndim() == 1) return operand.unsqueeze(0);
  return is_last ? operand : operand.swap_dims(-2, -1);
}

/// A product with the dims that vector operands leave out.
Tensor as_matrices(Tensor product, const Tensor& x, const Tensor& y) {
  if (y.ndim() == 1) product = product.unsqueeze(-1);
  return x.ndim() == 1 ? product.unsqueeze(-2) : product;
}

/// Where item `item` of a batch lies in the leading dims of `operand`, which broadcast to it.
Dims index_in(const Tensor& operand, const Dims& batch, int64_t item) {
  Dims index(operand.shape().begin(), operand.shape().end() - 2);
  for (size_t back = 1; back <= index.size(); ++back) {
    const int64_t size = batch[batch.size() - back];
    index[index.size() - back] = index[index.size() - back] == 1 ? 0 : item % size;
    item /= size;
  }
  return index;
}

/// out[..., M, N] = left[..., M, K] times the transpose of right[..., N, K], or with `as_stored`
/// times right[..., K, N]. Leading dims broadcast.
void batched_linear(Team& team, const Tensor& left, const Tensor& right, const Tensor& out,
                    bool as_stored = false) {
  if (out.numel() == 0) return;
  if (right.ndim() == 2 && right.is_list()) {
    return batched_linear(team, left, joined(right), out, as_stored);
  }
  const auto oriented = [&](const Matrix& matrix) {
    return as_stored ? matrix.transposed() : matrix;
  };
  if (right.ndim() == 2 && out.ndim() > 2 && out.is_contiguous()) {
    // One pass over the weight serves the whole batch.
    const int64_t rows = out.numel() / out.size(-1);
    Scratch::Frame frame(team.scratch());
    return linear(team, frame.reshaped(left, {rows, left.size(-1)}), oriented(Matrix(right)),
                  out.reshaped({rows, out.size(-1)}));
  }
  const Dims batch(out.shape().begin(), out.shape().end() - 2);
  const auto multiply_item = [&](int64_t item, Team& its_team) {
    const auto matrix_of = [&](Tensor stack) {
      for (const int64_t index : index_in(stack, batch, item)) stack = stack.select(0, index);
      return stack;
    };
    const Dims index = index_in(right, batch, item);
    linear(its_team, matrix_of(left), oriented(Matrix(right, {index.begin(), index.end()})),
           matrix_of(out));
  };
  // Small items are tasks. A large one is shared out, and hears interrupts between its own tasks.
  constexpr double kMostProductsInTask = 64 << 20;
  const int64_t items = checked_numel(batch);
  const double products = static_cast<double>(out.size(-2) * out.size(-1)) * left.size(-1);
  if (items >= team.size() && items > 1 && products <= kMostProductsInTask) {
    return team.for_each(items, multiply_item);
  }
  for (int64_t item = 0; item < items; ++item) multiply_item(item, team);
}

/// As batched_linear, but also sums over the dims of `batch` along which `grad` was broadcast.
/// Those dims join the summed one, so there is a single rounding and no product per item.
void linear_summing_broadcasts(Team& team, const Tensor& left, const Tensor& right,
                               const Dims& batch, Tensor grad) {
  const auto batch_dims = static_cast<int>(batch.size());
  while (grad.ndim() < batch_dims + 2) grad = grad.unsqueeze(0);
  Dims kept;
  Dims summed;
  for (int dim = 0; dim < batch_dims; ++dim) {
    (grad.size(dim) == batch[dim] ? kept : summed).push_back(dim);
  }
  if (summed.empty()) return batched_linear(team, left, right, grad);

  Dims order = kept;
  order.push_back(batch_dims);
  for (const int64_t dim : summed) order.push_back(dim);
  order.push_back(batch_dims + 1);
  Scratch::Frame frame(team.scratch());
  const auto fold = [&](const Tensor& operand) {
    Dims shape = batch;
    for (const int dim : {-2, -1}) shape.push_back(operand.size(dim));
    const Tensor arranged = permuted(operand.broadcast_to(shape), order);
    const auto* first_summed = arranged.shape().begin() + std::ssize(kept) + 1;
    Dims folded(arranged.shape().begin(), first_summed);
    folded.push_back(checked_numel(Dims(first_summed, arranged.shape().end())));
    return frame.reshaped(arranged, folded);
  };
  for (size_t index = summed.size(); index-- > 0;) {
    grad = grad.select(static_cast<int>(summed[index]), 0);
  }
  batched_linear(team, fold(left), fold(right), grad);
}

/// x_grad[..., M, K] from grad[..., M, N] and weight[..., N, K], which is packed or quantised. Its
/// leading dims cannot join the summed one, so products that x_grad sums are taken apart.
void grad_through_weight(Team& team, const Tensor& grad, const Tensor& weight,
                         const Tensor& x_grad) {
  Dims shape = grad.shape();
  shape.back() = x_grad.size(-1);
  if (shape == x_grad.shape()) return batched_linear(team, grad, weight, x_grad, true);
  Scratch::Frame frame(team.scratch());
  const Tensor terms = frame.tensor(shape, DType::Float32);
  batched_linear(team, grad, weight, terms, true);
  evaluate(team, nullptr, {terms}, shape, x_grad);
}

void run_matmul(const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y,
                const Tensor& out) {
  Team team;
  batched_linear(team, with_summed_dim_last(x, !transpose_x), with_summed_dim_last(y, transpose_y),
                 as_matrices(out, x, y));
}

void run_matmul_grad(const Tensor& x, const Tensor& y, const Tensor& out_grad, bool transpose_x,
                     bool transpose_y, bool /*frozen*/, const Tensor& x_grad,
                     const Tensor& y_grad) {
  const Tensor y_nk = with_summed_dim_last(y, transpose_y);
  const Tensor x_grad_mk = with_summed_dim_last(x_grad, !transpose_x);
  const Tensor grad_mn = as_matrices(out_grad, x, y);
  const Dims batch(grad_mn.shape().begin(), grad_mn.shape().end() - 2);
  Team team;
  if (y.storage().is_plain()) {
    linear_summing_broadcasts(team, grad_mn, y_nk.swap_dims(-2, -1), batch, x_grad_mk);
  } else {
    grad_through_weight(team, grad_mn, y_nk, x_grad_mk);
  }
  if (!y_grad.defined()) return;
  const Tensor x_km = with_summed_dim_last(x, !transpose_x).swap_dims(-2, -1);
  linear_summing_broadcasts(team, grad_mn.swap_dims(-2, -1), x_km, batch,
                            with_summed_dim_last(y_grad, transpose_y));
}

const RegisterKernel<kernel::Matmul> kMatmulKernel({.run = run_matmul, .strided_outputs = true});
const RegisterKernel<kernel::MatmulGrad> kMatmulGradKernel({.run = run_matmul_grad,
                                                            .strided_outputs = true});

}  // namespace
}  // namespace moemesh::cpu
