// transpose and reshape.
#include "core/registry.h"
#include "cpu/ops/pieces.h"

namespace moemesh::cpu {
namespace {

void copy_in_pieces(const Tensor& source, const Tensor& out) {
  for_each_piece(out.dims(), out.ndim(), [&](const Piece& piece, Scratch::Frame&) {
    piece.of(out).copy_from(piece.of(source));
  });
}

void run_transpose(const Tensor& x, const std::vector<int64_t>& perm, const Tensor& out) {
  copy_in_pieces(permuted(x, perm), out);
}

/// The output has the sizes, which on a mesh are not those of the argument.
void run_reshape(const Tensor& x, const std::vector<int64_t>& /*shape*/, const Tensor& out) {
  copy_in_pieces(x, out.reshaped(x.dims()));
}

const RegisterKernel<kernel::Transpose> kTransposeKernel({.run = run_transpose,
                                                          .strided_outputs = true});
const RegisterKernel<kernel::Reshape> kReshapeKernel({.run = run_reshape});

}  // namespace
}  // namespace moemesh::cpu
