// copy, transpose and reshape, and their gradients.
#include "core/registry.h"
#include "cpu/ops/flat.h"

namespace moemesh::cpu {
namespace {

/// The two have as many values, in any shapes.
void copy_in_order(Plan& plan, const Tensor& source, const Tensor& out) {
  const Flat from(source, out.dtype());
  const Flat to(out, out.dtype());
  const Address<> start = Indirect::address_of(out);
  const int64_t bytes = out.storage().cell_bytes();
  const bool is_direct = out.is_contiguous();
  plan_pieces(plan, out.numel(), 1, [=](Range piece, Worker& worker) {
    Scratch::Frame frame(worker.scratch());
    std::byte* run =
        is_direct ? start.get() + piece.begin * bytes : frame.take(piece.size() * bytes);
    from.transfer(piece, run, /*is_write=*/false);
    if (!is_direct) to.transfer(piece, run, /*is_write=*/true);
  });
}

void plan_transpose(Plan& plan, const Tensor& x, const std::vector<int64_t>& perm,
                    const Tensor& out) {
  copy_in_order(plan, permuted(x, perm), out);
}

/// The output has the sizes, which on a mesh are not those of the argument.
void plan_reshape(Plan& plan, const Tensor& x, const std::vector<int64_t>& /*shape*/,
                  const Tensor& out) {
  copy_in_order(plan, x, out);
}

void plan_transpose_grad(Plan& plan, const Tensor& /*x*/, const Tensor& out_grad,
                         const std::vector<int64_t>& perm, const Tensor& x_grad) {
  copy_in_order(plan, out_grad, permuted(x_grad, perm));
}

void plan_reshape_grad(Plan& plan, const Tensor& /*x*/, const Tensor& out_grad,
                       const std::vector<int64_t>& /*shape*/, const Tensor& x_grad) {
  copy_in_order(plan, out_grad, x_grad);
}

const RegisterKernel<kernel::Copy> kCopyKernel({.plan = copy_in_order});
const RegisterKernel<kernel::Transpose> kTransposeKernel({.plan = plan_transpose});
const RegisterKernel<kernel::Reshape> kReshapeKernel({.plan = plan_reshape});
const RegisterKernel<kernel::TransposeGrad> kTransposeGradKernel({.plan = plan_transpose_grad});
const RegisterKernel<kernel::ReshapeGrad> kReshapeGradKernel({.plan = plan_reshape_grad});

}  // namespace
}  // namespace moemesh::cpu
