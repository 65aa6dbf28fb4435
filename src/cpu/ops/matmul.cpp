// matmul and its gradient, as on plan_linear.
#include <algorithm>

#include "core/check.h"
#include "core/registry.h"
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

/// As plan_linear, but also sums over the dims of `batch` along which `grad` was broadcast.
/// Those dims join the summed one, so there is a single rounding and no product per item.
void linear_summing_broadcasts(Plan& plan, const Tensor& left, const Tensor& right,
                               const Dims& batch, Tensor grad) {
  const auto batch_dims = static_cast<int>(batch.size());
  while (grad.ndim() < batch_dims + 2) grad = grad.unsqueeze(0);
  Dims kept;
  Dims summed;
  for (int dim = 0; dim < batch_dims; ++dim) {
    (grad.size(dim) == batch[dim] ? kept : summed).push_back(dim);
  }
  if (summed.empty()) return plan_linear(plan, left, right, grad);

  Dims order = kept;
  order.push_back(batch_dims);
  for (const int64_t dim : summed) order.push_back(dim);
  order.push_back(batch_dims + 1);
  const Plan::Frame frame(plan);
  const auto fold = [&](const Tensor& operand) {
    Dims shape = batch;
    for (const int dim : {-2, -1}) shape.push_back(operand.size(dim));
    const Tensor arranged =
        permuted((operand.is_list() ? plan.clone(operand) : operand).broadcast_to(shape), order);
    const auto* first_summed = arranged.shape().begin() + std::ssize(kept) + 1;
    Dims folded(arranged.shape().begin(), first_summed);
    folded.push_back(checked_numel(Dims(first_summed, arranged.shape().end())));
    return (arranged.is_contiguous() ? arranged : plan.clone(arranged)).reshaped(folded);
  };
  for (size_t index = summed.size(); index-- > 0;) {
    grad = grad.select(static_cast<int>(summed[index]), 0);
  }
  plan_linear(plan, fold(left), fold(right), grad);
}

/// x_grad[..., M, K] from grad[..., M, N] and weight[..., N, K], which is packed or quantised. Its
/// leading dims cannot join the summed one, so products that x_grad sums are taken apart.
void grad_through_weight(Plan& plan, const Tensor& grad, const Tensor& weight,
                         const Tensor& x_grad) {
  Dims shape = grad.shape();
  shape.back() = x_grad.size(-1);
  if (shape == x_grad.shape()) return plan_linear(plan, grad, weight, x_grad, true);
  const Plan::Frame frame(plan);
  const Tensor terms = plan.tensor(shape, DType::Float32);
  plan_linear(plan, grad, weight, terms, true);
  evaluate(plan, nullptr, {terms}, shape, x_grad);
}

void plan_matmul(Plan& plan, const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y,
                 const Tensor& out) {
  plan_linear(plan, with_summed_dim_last(x, !transpose_x), with_summed_dim_last(y, transpose_y),
              as_matrices(out, x, y));
}

void plan_matmul_grad(Plan& plan, const Tensor& x, const Tensor& y, const Tensor& out_grad,
                      bool transpose_x, bool transpose_y, bool /*frozen*/, const Tensor& x_grad,
                      const Tensor& y_grad) {
  const Tensor grad_mn = as_matrices(out_grad, x, y);
  const Dims batch(grad_mn.shape().begin(), grad_mn.shape().end() - 2);
  if (x_grad.defined()) {
    const Tensor y_nk = with_summed_dim_last(y, transpose_y);
    const Tensor x_grad_mk = with_summed_dim_last(x_grad, !transpose_x);
    if (y.storage().is_plain()) {
      linear_summing_broadcasts(plan, grad_mn, y_nk.swap_dims(-2, -1), batch, x_grad_mk);
    } else {
      grad_through_weight(plan, grad_mn, y_nk, x_grad_mk);
    }
  }
  if (!y_grad.defined()) return;
  const Tensor x_km = with_summed_dim_last(x, !transpose_x).swap_dims(-2, -1);
  linear_summing_broadcasts(plan, grad_mn.swap_dims(-2, -1), x_km, batch,
                            with_summed_dim_last(y_grad, transpose_y));
}

const RegisterKernel<kernel::Matmul> kMatmulKernel({.plan = plan_matmul});
const RegisterKernel<kernel::MatmulGrad> kMatmulGradKernel({.plan = plan_matmul_grad});

}  // namespace
}  // namespace moemesh::cpu
