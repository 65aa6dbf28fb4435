// transpose and reshape, and their gradients.
#include "core/registry.h"
#include "cpu/ops/pieces.h"

namespace moemesh::cpu {
namespace {

void copy_in_pieces(const Tensor& source, const Tensor& out) {
  for_each_piece(out.shape(), out.ndim(), [&](const Piece& piece, Scratch::Frame&) {
    piece.of(out).copy_from(piece.of(source));
  });
}

void run_transpose(const Tensor& x, const std::vector<int64_t>& perm, const Tensor& out) {
  copy_in_pieces(permuted(x, perm), out);
}

/// The output has the sizes, which on a mesh are not those of the argument.
void run_reshape(const Tensor& x, const std::vector<int64_t>& /*shape*/, const Tensor& out) {
  copy_in_pieces(x, out.reshaped(x.shape()));
}

void run_transpose_grad(const Tensor& /*x*/, const Tensor& out_grad,
                        const std::vector<int64_t>& perm, const Tensor& x_grad) {
  copy_in_pieces(out_grad, permuted(x_grad, perm));
}

void run_reshape_grad(const Tensor& /*x*/, const Tensor& out_grad,
                      const std::vector<int64_t>& shape, const Tensor& x_grad) {
  run_reshape(out_grad, shape, x_grad);
}

const RegisterKernel<kernel::Transpose> kTransposeKernel({.run = run_transpose,
                                                          .strided_outputs = true});
const RegisterKernel<kernel::Reshape> kReshapeKernel({.run = run_reshape});
const RegisterKernel<kernel::TransposeGrad> kTransposeGradKernel({.run = run_transpose_grad,
                                                                  .strided_outputs = true});
const RegisterKernel<kernel::ReshapeGrad> kReshapeGradKernel({.run = run_reshape_grad});

}  // namespace
}  // namespace moemesh::cpu
