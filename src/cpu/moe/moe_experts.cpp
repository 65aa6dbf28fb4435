// The CPU kernels of moe_expert_ffn, moe_combine and moe_experts.
#include "core/registry.h"
#include "cpu/moe/experts.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

void expert_ffn(Plan& plan, const Tensor& x, const Tensor& ids, const Tensor& gate,
                const Tensor& up, const Tensor& down, const ExpertOptions& options,
                const Tensor& expert_out) {
  const int64_t top_k = ids.size(1);
  const FloatRows rows(expert_out);
  const auto write = [=](Scratch&, int64_t token, Range cols, const float* const* outputs) {
    for (int64_t slot = 0; slot < top_k; ++slot) {
      if (outputs[slot] != nullptr) {
        rows.write(token * top_k + slot, cols.begin, cols.size(), outputs[slot]);
      } else if (cols.begin == 0) {
        rows.write_zeros(token * top_k + slot);
      }
    }
  };
  plan_experts(plan, {x, ids, gate, up, down, options, {}}, write);
}

void combine(Plan& plan, const Tensor& expert_out, const Tensor& ids, const Tensor& weights,
             const Tensor& y) {
  const ExpertIds choices(plan, ids, ExpertIds::kAnyCount);
  const int64_t top_k = choices.top_k();
  const FloatRows outputs(expert_out);
  const FloatRows factors(weights);
  const FloatRows result(y);
  plan.chunks(y.size(0), top_k * result.cols(), [=](Range tokens, Scratch& scratch) {
    Scratch::Frame frame(scratch);
    auto* row = frame.take<float>(padded(result.cols()));
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const auto output_of = [&](int64_t slot) -> const float* {
        if (choices.at(token, slot) < 0) return nullptr;
        outputs.read(token * top_k + slot, 0, result.cols(), row);
        return row;
      };
      combine_token(scratch, token, {0, result.cols()}, top_k, factors, output_of, result);
    }
  });
}

void fused_experts(Plan& plan, const Tensor& x, const Tensor& ids, const Tensor& weights,
                   const Tensor& gate, const Tensor& up, const Tensor& down,
                   const ExpertOptions& options, bool weight_input, const Tensor& y) {
  const Tensor none;
  const FloatRows factors(weight_input ? none : weights);
  const FloatRows result(y);
  const auto sum = [=, top_k = ids.size(1)](Scratch& scratch, int64_t token, Range cols,
                                            const float* const* outputs) {
    combine_token(
        scratch, token, cols, top_k, factors, [outputs](int64_t slot) { return outputs[slot]; },
        result);
  };
  plan_experts(plan, {x, ids, gate, up, down, options, weight_input ? weights : none}, sum);
}

const RegisterKernel<kernel::MoeExpertFfn> kExpertFfn({.plan = expert_ffn});
const RegisterKernel<kernel::MoeCombine> kCombine({.plan = combine});
const RegisterKernel<kernel::MoeExperts> kExperts({.plan = fused_experts});

}  // namespace
}  // namespace moemesh::cpu
