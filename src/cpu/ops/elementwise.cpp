#include <algorithm>
#include <array>
#include <functional>
#include <limits>

#include "core/registry.h"
#include "cpu/gemm/selection.h"
#include "cpu/ops/pieces.h"

namespace moemesh::cpu {
namespace {

template <class Operation>
void combine_values(const float* left, const float* right, int64_t count, float* results) {
  std::transform(left, left + count, right, results, Operation{});
}

/// silu(gate) * up, or silu(up) without a gate, on the experts' own vector loop.
void gate_by_silu(const float* gate, const float* up, int64_t count, float* results) {
  // Adding -0 changes no value, not even the sign of a zero.
  constexpr Gating kPlainSilu{Nonlinearity::Silu, 1, std::numeric_limits<float>::infinity(), -0.0F};
  const int64_t whole = count / kDepthUnit * kDepthUnit;
  std::copy_n(up, whole, results);
  row_kernels().activate(kPlainSilu, gate, results, whole);

  std::array<float, kDepthUnit> last_gate{};
  std::array<float, kDepthUnit> last_up{};
  if (gate != nullptr) std::copy(gate + whole, gate + count, last_gate.begin());
  std::copy(up + whole, up + count, last_up.begin());
  row_kernels().activate(kPlainSilu, gate != nullptr ? last_gate.data() : nullptr, last_up.data(),
                         kDepthUnit);
  std::copy_n(last_up.begin(), count - whole, results + whole);
}

template <auto Combine>
void run_binary(const Tensor& x, const Tensor& y, const Tensor& out) {
  const Tensor whole_x = x.broadcast_to(out.dims());
  const Tensor whole_y = y.broadcast_to(out.dims());
  for_each_piece(out.dims(), out.ndim(), [&](const Piece& piece, Scratch::Frame& frame) {
    const Tensor left = as_floats(frame, piece.of(whole_x));
    const Tensor right = as_floats(frame, piece.of(whole_y));
    write_floats(frame, piece.of(out), [&](float* results) {
      Combine(left.data<float>(), right.data<float>(), left.numel(), results);
    });
  });
}

void run_silu(const Tensor& x, const Tensor& out) {
  for_each_piece(out.dims(), out.ndim(), [&](const Piece& piece, Scratch::Frame& frame) {
    const Tensor values = as_floats(frame, piece.of(x));
    write_floats(frame, piece.of(out), [&](float* results) {
      gate_by_silu(nullptr, values.data<float>(), values.numel(), results);
    });
  });
}

const RegisterKernel<kernel::Add> kAddKernel({.run = run_binary<combine_values<std::plus<>>>,
                                              .strided_outputs = true});
const RegisterKernel<kernel::Multiply> kMultiplyKernel(
    {.run = run_binary<combine_values<std::multiplies<>>>, .strided_outputs = true});
const RegisterKernel<kernel::Swiglu> kSwigluKernel({.run = run_binary<gate_by_silu>,
                                                    .strided_outputs = true});
const RegisterKernel<kernel::Silu> kSiluKernel({.run = run_silu, .strided_outputs = true});

}  // namespace
}  // namespace moemesh::cpu
