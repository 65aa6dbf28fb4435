// The CPU kernels of moe_expert_ffn, moe_combine and moe_experts.
#include <algorithm>

#include "core/registry.h"
#include "cpu/experts.h"
#include "cpu/float_rows.h"
#include "cpu/isa.h"
#include "cpu/scratch.h"
#include "cpu/slots.h"
#include "cpu/thread_pool.h"
#include "moemesh/runtime.h"

namespace moemesh::cpu {
namespace {

/// Sums a token's slots in their order, so that the fused op and the pair of ops give the same
/// bits. `output_of(slot)` is a padded row, or null to skip the slot.
template <class OutputOf>
void combine_token(int64_t token, const FloatRows& weights, OutputOf output_of,
                   const FloatRows& y) {
  const int64_t count = padded(y.cols());
  thread_local Scratch scratch;
  auto* sums = scratch.reserve<float>(count);
  std::fill_n(sums, count, 0.0F);
  for (int64_t slot = 0; slot < weights.cols(); ++slot) {
    if (const float* output = output_of(slot)) {
      row_kernels().add_scaled(output, weights.at(token, slot), count, sums);
    }
  }
  y.write(token, 0, y.cols(), sums);
}

void expert_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                const Tensor& down, const ExpertOptions& options, const Tensor& expert_out) {
  const int64_t top_k = ids.size(1);
  const FloatRows rows(expert_out.reshaped({x.size(0) * top_k, x.size(1)}));
  const std::vector<float> zeros(x.size(1));
  run_experts({x, ids, gate, up, down, options, {}},
              [&](int64_t token, const float* const* outputs) {
                for (int64_t slot = 0; slot < top_k; ++slot) {
                  rows.write(token * top_k + slot, 0, rows.cols(),
                             outputs[slot] != nullptr ? outputs[slot] : zeros.data());
                }
              });
}

void combine(const Tensor& expert_out, const Tensor& ids, const Tensor& weights, const Tensor& y) {
  const ExpertIds choices(ids, ExpertIds::kAnyCount);
  const FloatRows factors(weights);
  const FloatRows result(y);
  const Chunks chunks(y.size(0), choices.top_k() * result.cols(), num_threads());
  parallel_for(chunks.size(), [&](int64_t chunk) {
    std::vector<float> row(padded(result.cols()) + 1);
    for (int64_t token = chunks[chunk].begin; token < chunks[chunk].end; ++token) {
      const FloatRows outputs(expert_out.select(0, token));
      const auto output_of = [&](int64_t slot) -> const float* {
        if (choices.at(token, slot) < 0) return nullptr;
        outputs.read(slot, 0, result.cols(), row.data());
        return row.data();
      };
      combine_token(token, factors, output_of, result);
    }
  });
}

void fused_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate,
                   const Tensor& up, const Tensor& down, const ExpertOptions& options,
                   bool weight_input, const Tensor& y) {
  static constexpr float kOne = 1;
  const FloatRows factors(
      weight_input ? Tensor::view(&kOne, weights.shape(), DType::Float32, {0, 0}) : weights);
  const FloatRows result(y);
  run_experts({x, ids, gate, up, down, options, weight_input ? weights : Tensor()},
              [&](int64_t token, const float* const* outputs) {
                combine_token(
                    token, factors, [outputs](int64_t slot) { return outputs[slot]; }, result);
              });
}

const RegisterKernel<kernel::MoeExpertFfn> kExpertFfn({.backend = Backend::Cpu, .run = expert_ffn});
const RegisterKernel<kernel::MoeCombine> kCombine({.backend = Backend::Cpu, .run = combine});
const RegisterKernel<kernel::MoeExperts> kExperts({.backend = Backend::Cpu, .run = fused_experts});

}  // namespace
}  // namespace moemesh::cpu
