#include <cmath>
#include <functional>

#include "core/registry.h"
#include "cpu/ops/pieces.h"

namespace moemesh::cpu {
namespace {

float silu_of(float value) { return value / (1.0F + std::exp(-value)); }

struct GatedBySilu {
  float operator()(float gate, float up) const { return silu_of(gate) * up; }
};

template <class Combine>
void run_binary(const Tensor& x, const Tensor& y, const Tensor& out) {
  const Tensor whole_x = x.broadcast_to(out.shape());
  const Tensor whole_y = y.broadcast_to(out.shape());
  for_each_piece(out.shape(), out.ndim(), [&](const Piece& piece) {
    const Tensor left = as_floats(piece.of(whole_x));
    const Tensor right = as_floats(piece.of(whole_y));
    write_floats(piece.of(out), [&](float* results) {
      const float* first = left.data<float>();
      std::transform(first, first + left.numel(), right.data<float>(), results, Combine{});
    });
  });
}

void run_silu(const Tensor& x, const Tensor& out) {
  for_each_piece(out.shape(), out.ndim(), [&](const Piece& piece) {
    const Tensor values = as_floats(piece.of(x));
    write_floats(piece.of(out), [&](float* results) {
      std::transform(values.data<float>(), values.data<float>() + values.numel(), results, silu_of);
    });
  });
}

const RegisterKernel<kernel::Add> kAddKernel({.run = run_binary<std::plus<float>>});
const RegisterKernel<kernel::Multiply> kMultiplyKernel({.run = run_binary<std::multiplies<float>>});
const RegisterKernel<kernel::Swiglu> kSwigluKernel({.run = run_binary<GatedBySilu>});
const RegisterKernel<kernel::Silu> kSiluKernel({.run = run_silu});

}  // namespace
}  // namespace moemesh::cpu
