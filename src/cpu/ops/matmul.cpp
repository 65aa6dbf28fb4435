// matmul and its gradient, as batches of cpu::linear.
#include <algorithm>

#include "core/check.h"
#include "core/registry.h"
#include "cpu/linear.h"
#include "cpu/ops/pieces.h"
#include "cpu/thread_pool.h"

namespace moemesh::cpu {
namespace {

/// An operand as [..., rows, summed]. A vector is one row.
Tensor with_summed_dim_last(const Tensor& operand, bool is_last) {
  if (operand.ndim() == 1) return operand.unsqueeze(0);
  return is_last ? operand : operand.swap_dims(-2, -1);
}

/// A product's shape with the dims that vector operands leave out.
Shape product_shape(Shape shape, const Tensor& x, const Tensor& y) {
  if (y.ndim() == 1) shape.push_back(1);
  if (x.ndim() == 1) shape.insert(shape.end() - 1, 1);
  return shape;
}

Tensor without_list(const Tensor& matrix) { return matrix.is_list() ? matrix.clone() : matrix; }

/// out[..., M, N] = left[..., M, K] times the transpose of right[..., N, K]; leading dims
/// broadcast.
void batched_linear(const Tensor& left, const Tensor& right, const Tensor& out) {
  if (out.numel() == 0) return;
  if (left.size(-1) == 0) {
    return out.copy_from(Tensor::zeros({}, out.dtype()).broadcast_to(out.shape()));
  }
  if (out.ndim() == 2) return linear(without_list(left), without_list(right), out);
  if (right.ndim() == 2 && out.is_contiguous()) {
    // One pass over the weight serves the whole batch.
    const int64_t rows = out.numel() / out.size(-1);
    return batched_linear(left.reshaped({rows, left.size(-1)}), right,
                          out.reshaped({rows, out.size(-1)}));
  }
  parallel_for(out.size(0), [&](int64_t index) {
    const auto item = [&](const Tensor& operand) {
      if (operand.ndim() < out.ndim()) return operand;
      return operand.select(0, operand.size(0) == 1 ? 0 : index);
    };
    batched_linear(item(left), item(right), out.select(0, index));
  });
}

/// As batched_linear, but also sums over the dims of `batch` along which `grad` was broadcast.
/// Those dims join the summed one, so there is a single rounding and no product per item.
void linear_summing_broadcasts(const Tensor& left, const Tensor& right, const Shape& batch,
                               Tensor grad) {
  const auto batch_dims = static_cast<int>(batch.size());
  while (grad.ndim() < batch_dims + 2) grad = grad.unsqueeze(0);
  std::vector<int64_t> kept;
  std::vector<int64_t> summed;
  for (int dim = 0; dim < batch_dims; ++dim) {
    (grad.size(dim) == batch[dim] ? kept : summed).push_back(dim);
  }
  if (summed.empty()) return batched_linear(left, right, grad);

  std::vector<int64_t> order = kept;
  order.push_back(batch_dims);
  order.insert(order.end(), summed.begin(), summed.end());
  order.push_back(batch_dims + 1);
  const auto fold = [&](const Tensor& operand) {
    Shape shape = batch;
    shape.insert(shape.end(), {operand.size(-2), operand.size(-1)});
    const Tensor arranged = permuted(operand.broadcast_to(shape), order);
    const auto first_summed = arranged.shape().begin() + std::ssize(kept) + 1;
    Shape folded(arranged.shape().begin(), first_summed);
    folded.push_back(checked_numel(Shape(first_summed, arranged.shape().end())));
    return arranged.reshaped(folded);
  };
  for (auto dim = summed.rbegin(); dim != summed.rend(); ++dim) {
    grad = grad.select(static_cast<int>(*dim), 0);
  }
  batched_linear(fold(left), fold(right), grad);
}

void run_matmul(const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y,
                const Tensor& out) {
  batched_linear(with_summed_dim_last(x, !transpose_x), with_summed_dim_last(y, transpose_y),
                 out.reshaped(product_shape(out.shape(), x, y)));
}

void run_matmul_grad(const Tensor& x, const Tensor& y, const Tensor& out_grad, bool transpose_x,
                     bool transpose_y, const Tensor& x_grad, const Tensor& y_grad) {
  const Tensor x_km = with_summed_dim_last(x, !transpose_x).swap_dims(-2, -1);
  const Tensor y_kn = with_summed_dim_last(y, transpose_y).swap_dims(-2, -1);
  const Tensor grad_mn = out_grad.reshaped(product_shape(out_grad.shape(), x, y));
  const Shape batch(grad_mn.shape().begin(), grad_mn.shape().end() - 2);
  linear_summing_broadcasts(grad_mn, y_kn, batch, with_summed_dim_last(x_grad, !transpose_x));
  linear_summing_broadcasts(grad_mn.swap_dims(-2, -1), x_km, batch,
                            with_summed_dim_last(y_grad, transpose_y));
}

const RegisterKernel<kernel::Matmul> kMatmulKernel({.run = run_matmul});
const RegisterKernel<kernel::MatmulGrad> kMatmulGradKernel({.run = run_matmul_grad});

}  // namespace
}  // namespace moemesh::cpu
