// The CPU kernels of the gradients of moe_expert_ffn, moe_combine and moe_experts.
#include "core/registry.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/experts_grad.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

void expert_ffn_grad(Plan& plan, const Tensor& x, const Tensor& ids, const Tensor& gate,
                     const Tensor& up, const Tensor& down, const Tensor& out_grad,
                     const ExpertOptions& options, bool /*frozen*/, const Tensor& x_grad,
                     const Tensor& gate_grad, const Tensor& up_grad, const Tensor& down_grad) {
  const Tensor none;
  const ExpertsGradCall call{{x, ids, gate, up, down, options, none}, none, out_grad};
  plan_experts_grad(plan, call, x_grad, none);
  plan_experts_weight_grad(plan, call, gate_grad, up_grad, down_grad);
}

void combine_grad(Plan& plan, const Tensor& expert_out, const Tensor& ids, const Tensor& weights,
                  const Tensor& out_grad, const Tensor& expert_out_grad,
                  const Tensor& weights_grad) {
  const ExpertIds choices(plan, ids, ExpertIds::kAnyCount);
  const int64_t top_k = choices.top_k();
  const FloatRows outputs(expert_out);
  const FloatRows factors(weights);
  const FloatRows given(out_grad);
  const FloatRows output_grads(expert_out_grad);
  const FloatRows factor_grads(weights_grad);
  const int64_t cols = given.cols();
  plan.chunks(ids.size(0), top_k * cols, [=](Range tokens, Scratch& scratch) {
    Scratch::Frame frame(scratch);
    auto* grad = frame.take<float>(padded(cols));
    auto* row = frame.take<float>(padded(cols));
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      given.read(token, 0, cols, grad);
      for (int64_t slot = 0; slot < top_k; ++slot) {
        const bool is_used = choices.at(token, slot) >= 0;
        if (factor_grads.present()) {
          if (is_used) outputs.read(token * top_k + slot, 0, cols, row);
          const float product = is_used ? row_kernels().dot(row, grad, padded(cols)) : 0;
          factor_grads.write(token, slot, 1, &product);
        }
        if (!output_grads.present()) continue;
        if (is_used) {
          std::copy_n(grad, padded(cols), row);
          row_kernels().scale(factors.at(token, slot), padded(cols), row);
          output_grads.write(token * top_k + slot, 0, cols, row);
        } else {
          output_grads.write_zeros(token * top_k + slot);
        }
      }
    }
  });
}

/// Either gradient of moe_experts: `PlanOf` on the call and the outputs.
template <auto PlanOf, class... Outputs>
void fused_experts_grad(Plan& plan, const Tensor& x, const Tensor& ids, const Tensor& weights,
                        const Tensor& gate, const Tensor& up, const Tensor& down,
                        const Tensor& out_grad, const ExpertOptions& options, bool weight_input,
                        const Outputs&... outputs) {
  const Tensor none;
  PlanOf(plan,
         {{x, ids, gate, up, down, options, weight_input ? weights : none},
          weight_input ? none : weights,
          out_grad},
         outputs...);
}

const RegisterKernel<kernel::MoeExpertFfnGrad> kExpertFfnGrad({.plan = expert_ffn_grad});
const RegisterKernel<kernel::MoeCombineGrad> kCombineGrad({.plan = combine_grad});
const RegisterKernel<kernel::MoeExpertsGrad> kExpertsGrad(
    {.plan = fused_experts_grad<plan_experts_grad, Tensor, Tensor>});
const RegisterKernel<kernel::MoeExpertsWeightGrad> kExpertsWeightGrad(
    {.plan = fused_experts_grad<plan_experts_weight_grad, Tensor, Tensor, Tensor>});

}  // namespace
}  // namespace moemesh::cpu
