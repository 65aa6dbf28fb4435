// Shape functions of matmul and its gradient.
#include "core/check.h"
#include "meta/infer.h"
#include "meta/require.h"

namespace moemesh::meta {
namespace {

/// An operand's dims by their part in the product.
struct Operand {
  Dims batch;
  int64_t summed;
  Dims kept;  // Empty for a vector.
};

Operand split_operand(std::string_view name, const Tensor& tensor, bool sums_last_dim) {
  if (tensor.ndim() == 0) fail("{} must have at least one dim; got {}", name, describe(tensor));
  if (tensor.ndim() == 1) return {{}, tensor.size(0), {}};
  return {.batch = Dims(tensor.shape().begin(), tensor.shape().end() - 2),
          .summed = tensor.size(sums_last_dim ? -1 : -2),
          .kept = {tensor.size(sums_last_dim ? -2 : -1)}};
}

}  // namespace

Specs matmul(const Tensor& x, const Tensor& y, bool transpose_x, bool transpose_y) {
  require_float("x", x);
  require_weight("y", y);
  if (!transpose_y && !y.storage().is_plain()) {
    fail("y may be packed or quantised only with transpose_y; got {}", describe(y));
  }
  const Operand left = split_operand("x", x, !transpose_x);
  const Operand right = split_operand("y", y, transpose_y);
  if (left.summed != right.summed) {
    fail("x and y must agree in the summed dim; got {} in x {}{} and {} in y {}{}", left.summed,
         shape_text(x.shape()), transpose_x ? " (transposed)" : "", right.summed,
         shape_text(y.shape()), transpose_y ? " (transposed)" : "");
  }
  Dims shape = broadcast_shapes("the leading dims of x and y", left.batch, right.batch);
  for (const int64_t rows : left.kept) shape.push_back(rows);
  for (const int64_t columns : right.kept) shape.push_back(columns);
  return {{shape, x.dtype()}};
}

Specs matmul_grad(const Tensor& x, const Tensor& y, const Tensor& out_grad, bool transpose_x,
                  bool transpose_y, bool frozen) {
  const Dims shape = meta::matmul(x, y, transpose_x, transpose_y)[0].shape;
  require_float("out_grad", out_grad);
  if (out_grad.shape() != shape) {
    fail("out_grad must have the product's shape {}; got {}", shape_text(shape),
         describe(out_grad));
  }
  return {gradient_of(x), gradient_of(y, frozen)};
}

}  // namespace moemesh::meta
