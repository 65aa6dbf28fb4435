// The elementwise ops and their gradients.
#include <algorithm>
#include <array>
#include <limits>

#include "core/registry.h"
#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/selection.h"
#include "cpu/ops/evaluate.h"

namespace moemesh::cpu {
namespace {

// Adding -0 changes no value, not even the sign of a zero.
constexpr Gating kPlainSilu{Nonlinearity::Silu, 1, std::numeric_limits<float>::infinity(), -0.0F};

float same(float x) { return x; }
float negated(float x) { return -x; }
float plus(float x, float y) { return x + y; }
float minus(float x, float y) { return x - y; }
float times(float x, float y) { return x * y; }
float over(float x, float y) { return x / y; }
float larger(float x, float y) { return x > y || std::isnan(x) ? x : y; }
float divisor_grad(float x, float y, float out_grad) { return -out_grad * (x / y / y); }

/// silu(gate) * up, or silu(up) without a gate, on the experts' own vector loop.
void gate_by_silu(const float* gate, const float* up, int64_t count, float* results) {
  const int64_t whole = count / kDepthUnit * kDepthUnit;
  if (results != up) std::copy_n(up, whole, results);
  row_kernels().activate(kPlainSilu, gate, results, whole);
  if (whole == count) return;

  std::array<float, kDepthUnit> last_gate{};
  std::array<float, kDepthUnit> last_up{};
  if (gate != nullptr) std::copy(gate + whole, gate + count, last_gate.begin());
  std::copy(up + whole, up + count, last_up.begin());
  row_kernels().activate(kPlainSilu, gate != nullptr ? last_gate.data() : nullptr, last_up.data(),
                         kDepthUnit);
  std::copy_n(last_up.begin(), count - whole, results + whole);
}

void silu_values(const float* const* operands, int64_t count, float* results) {
  gate_by_silu(nullptr, operands[0], count, results);
}

void swiglu_values(const float* const* operands, int64_t count, float* results) {
  gate_by_silu(operands[0], operands[1], count, results);
}

/// From out_grad, up and perhaps gate: the gradient of the gate or of up.
template <bool OfGate>
void gating_grad(const float* const* operands, int64_t count, float* results) {
  constexpr int64_t kStep = 4 * kDepthUnit;
  const bool has_gate = operands[2] != nullptr;
  std::array<std::array<float, kStep>, 4> rows{};
  auto& [out_grad, up, gate, hidden] = rows;
  for (int64_t first = 0; first < count; first += kStep) {
    const int64_t size = std::min(kStep, count - first);
    for (int index = 0; index < (has_gate ? 3 : 2); ++index) {
      std::copy_n(operands[index] + first, size, rows.at(index).begin());
    }
    row_kernels().activate_grad(kPlainSilu, has_gate ? gate.data() : nullptr, up.data(),
                                out_grad.data(), kStep, hidden.data());
    std::copy_n((OfGate ? gate : up).begin(), size, results + first);
  }
}

template <Formula Combine>
void plan_binary(Plan& plan, const Tensor& x, const Tensor& y, const Tensor& out) {
  evaluate(plan, Combine, {x, y}, out.shape(), out);
}

template <Formula Function>
void plan_unary(Plan& plan, const Tensor& x, const Tensor& out) {
  evaluate(plan, Function, {x}, out.shape(), out);
}

void sigmoid_values(const float* const* operands, int64_t count, float* results) {
  sequence_kernels().sigmoid(operands[0], count, results);
}

template <float (*OfY)(float)>
void plan_add_grad(Plan& plan, const Tensor& /*x*/, const Tensor& /*y*/, const Tensor& out_grad,
                   const Tensor& x_grad, const Tensor& y_grad) {
  evaluate(plan, for_each_value<same>, {out_grad}, out_grad.shape(), x_grad);
  evaluate(plan, for_each_value<OfY>, {out_grad}, out_grad.shape(), y_grad);
}

void plan_multiply_grad(Plan& plan, const Tensor& x, const Tensor& y, const Tensor& out_grad,
                        const Tensor& x_grad, const Tensor& y_grad) {
  evaluate(plan, for_each_value<times>, {out_grad, y}, out_grad.shape(), x_grad);
  evaluate(plan, for_each_value<times>, {out_grad, x}, out_grad.shape(), y_grad);
}

void plan_divide_grad(Plan& plan, const Tensor& x, const Tensor& y, const Tensor& out_grad,
                      const Tensor& x_grad, const Tensor& y_grad) {
  evaluate(plan, for_each_value<over>, {out_grad, y}, out_grad.shape(), x_grad);
  evaluate(plan, for_each_value<divisor_grad>, {x, y, out_grad}, out_grad.shape(), y_grad);
}

void plan_silu_grad(Plan& plan, const Tensor& x, const Tensor& out_grad, const Tensor& x_grad) {
  evaluate(plan, gating_grad<false>, {out_grad, x}, out_grad.shape(), x_grad);
}

void plan_swiglu_grad(Plan& plan, const Tensor& gate, const Tensor& up, const Tensor& out_grad,
                      const Tensor& gate_grad, const Tensor& up_grad) {
  evaluate(plan, gating_grad<true>, {out_grad, up, gate}, out_grad.shape(), gate_grad);
  evaluate(plan, gating_grad<false>, {out_grad, up, gate}, out_grad.shape(), up_grad);
}

const RegisterKernel<kernel::Add> kAddKernel({.plan = plan_binary<for_each_value<plus>>});
const RegisterKernel<kernel::Subtract> kSubtractKernel(
    {.plan = plan_binary<for_each_value<minus>>});
const RegisterKernel<kernel::Multiply> kMultiplyKernel(
    {.plan = plan_binary<for_each_value<times>>});
const RegisterKernel<kernel::Divide> kDivideKernel({.plan = plan_binary<for_each_value<over>>});
const RegisterKernel<kernel::Swiglu> kSwigluKernel({.plan = plan_binary<swiglu_values>});
const RegisterKernel<kernel::Maximum> kMaximumKernel({.plan = plan_binary<for_each_value<larger>>});
const RegisterKernel<kernel::Silu> kSiluKernel({.plan = plan_unary<silu_values>});
const RegisterKernel<kernel::Sigmoid> kSigmoidKernel({.plan = plan_unary<sigmoid_values>});
const RegisterKernel<kernel::Softplus> kSoftplusKernel(
    {.plan = plan_unary<for_each_value<softplus_of>>});
const RegisterKernel<kernel::AddGrad> kAddGradKernel({.plan = plan_add_grad<same>});
const RegisterKernel<kernel::SubtractGrad> kSubtractGradKernel({.plan = plan_add_grad<negated>});
const RegisterKernel<kernel::MultiplyGrad> kMultiplyGradKernel({.plan = plan_multiply_grad});
const RegisterKernel<kernel::DivideGrad> kDivideGradKernel({.plan = plan_divide_grad});
const RegisterKernel<kernel::SwigluGrad> kSwigluGradKernel({.plan = plan_swiglu_grad});
const RegisterKernel<kernel::SiluGrad> kSiluGradKernel({.plan = plan_silu_grad});

}  // namespace
}  // namespace moemesh::cpu
