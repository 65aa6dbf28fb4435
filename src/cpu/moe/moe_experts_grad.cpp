// The CPU kernels of the gradients of moe_expert_ffn, moe_combine and moe_experts.
#include "core/registry.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/experts_grad.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

void expert_ffn_grad(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                     const Tensor& down, const Tensor& out_grad, const ExpertOptions& options,
                     bool /*frozen*/, const Tensor& x_grad, const Tensor& gate_grad,
                     const Tensor& up_grad, const Tensor& down_grad) {
  const Tensor none;
  const ExpertsGradCall call{{x, ids, gate, up, down, options, none}, none, out_grad};
  run_experts_grad(call, x_grad, none);
  run_experts_weight_grad(call, gate_grad, up_grad, down_grad);
}

void combine_grad(const Tensor& expert_out, const Tensor& ids, const Tensor& weights,
                  const Tensor& out_grad, const Tensor& expert_out_grad,
                  const Tensor& weights_grad) {
  Team team;
  const ExpertIds choices(team, ids, ExpertIds::kAnyCount);
  const int64_t top_k = choices.top_k();
  const FloatRows outputs(expert_out);
  const FloatRows factors(weights);
  const FloatRows given(out_grad);
  const FloatRows output_grads(expert_out_grad);
  const FloatRows factor_grads(weights_grad);
  const int64_t cols = given.cols();
  for_chunks(team, ids.size(0), top_k * cols, [&](Range tokens, Team& alone) {
    Scratch::Frame frame(alone.scratch());
    auto* grad = frame.take<float>(padded(cols));
    auto* row = frame.take<float>(padded(cols));
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      given.read(token, 0, cols, grad);
      for (int64_t slot = 0; slot < top_k; ++slot) {
        float product = 0;
        if (choices.at(token, slot) < 0) {
          output_grads.write_zeros(token * top_k + slot);
        } else {
          outputs.read(token * top_k + slot, 0, cols, row);
          product = row_kernels().dot(row, grad, padded(cols));
          std::copy_n(grad, padded(cols), row);
          row_kernels().scale(factors.at(token, slot), padded(cols), row);
          output_grads.write(token * top_k + slot, 0, cols, row);
        }
        factor_grads.write(token, slot, 1, &product);
      }
    }
  });
}

/// Either gradient of moe_experts: `Run` on the call and the outputs.
template <auto Run, class... Outputs>
void fused_experts_grad(const Tensor& x, const Tensor& ids, const Tensor& weights,
                        const Tensor& gate, const Tensor& up, const Tensor& down,
                        const Tensor& out_grad, const ExpertOptions& options, bool weight_input,
                        const Outputs&... outputs) {
  const Tensor none;
  Run({{x, ids, gate, up, down, options, weight_input ? weights : none},
       weight_input ? none : weights,
       out_grad},
      outputs...);
}

const RegisterKernel<kernel::MoeExpertFfnGrad> kExpertFfnGrad({.run = expert_ffn_grad,
                                                               .strided_outputs = true});
const RegisterKernel<kernel::MoeCombineGrad> kCombineGrad({.run = combine_grad,
                                                           .strided_outputs = true});
const RegisterKernel<kernel::MoeExpertsGrad> kExpertsGrad(
    {.run = fused_experts_grad<run_experts_grad, Tensor, Tensor>, .strided_outputs = true});
const RegisterKernel<kernel::MoeExpertsWeightGrad> kExpertsWeightGrad(
    {.run = fused_experts_grad<run_experts_weight_grad, Tensor, Tensor, Tensor>,
     .strided_outputs = true});

}  // namespace
}  // namespace moemesh::cpu
