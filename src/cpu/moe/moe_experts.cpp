// The CPU kernels of moe_expert_ffn, moe_combine and moe_experts.
#include "core/registry.h"
#include "cpu/moe/experts.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

void expert_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                const Tensor& down, const ExpertOptions& options, const Tensor& expert_out) {
  const int64_t top_k = ids.size(1);
  const FloatRows rows(expert_out);
  const auto write = [&](Team&, int64_t token, const float* const* outputs) {
    for (int64_t slot = 0; slot < top_k; ++slot) {
      if (outputs[slot] == nullptr) {
        rows.write_zeros(token * top_k + slot);
      } else {
        rows.write(token * top_k + slot, 0, rows.cols(), outputs[slot]);
      }
    }
  };
  run_experts({x, ids, gate, up, down, options, {}}, std::cref(write));
}

void combine(const Tensor& expert_out, const Tensor& ids, const Tensor& weights, const Tensor& y) {
  Team team;
  const ExpertIds choices(team, ids, ExpertIds::kAnyCount);
  const int64_t top_k = choices.top_k();
  const FloatRows outputs(expert_out);
  const FloatRows factors(weights);
  const FloatRows result(y);
  for_chunks(team, y.size(0), top_k * result.cols(), [&](Range tokens, Team& alone) {
    Scratch::Frame frame(alone.scratch());
    auto* row = frame.take<float>(padded(result.cols()));
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const auto output_of = [&](int64_t slot) -> const float* {
        if (choices.at(token, slot) < 0) return nullptr;
        outputs.read(token * top_k + slot, 0, result.cols(), row);
        return row;
      };
      combine_token(alone, token, top_k, factors, output_of, result);
    }
  });
}

void fused_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate,
                   const Tensor& up, const Tensor& down, const ExpertOptions& options,
                   bool weight_input, const Tensor& y) {
  const Tensor none;
  const FloatRows factors(weight_input ? none : weights);
  const FloatRows result(y);
  const auto sum = [&, top_k = ids.size(1)](Team& alone, int64_t token,
                                            const float* const* outputs) {
    combine_token(
        alone, token, top_k, factors, [outputs](int64_t slot) { return outputs[slot]; }, result);
  };
  run_experts({x, ids, gate, up, down, options, weight_input ? weights : none}, std::cref(sum));
}

const RegisterKernel<kernel::MoeExpertFfn> kExpertFfn({.run = expert_ffn, .strided_outputs = true});
const RegisterKernel<kernel::MoeCombine> kCombine({.run = combine, .strided_outputs = true});
const RegisterKernel<kernel::MoeExperts> kExperts({.run = fused_experts, .strided_outputs = true});

}  // namespace
}  // namespace moemesh::cpu
