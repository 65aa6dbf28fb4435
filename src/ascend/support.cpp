#include "ascend/support.h"

#include <initializer_list>

#include "ascend/operands.h"
#include "core/check.h"
#include "moemesh/runtime.h"

namespace moemesh::ascend {
namespace {

struct Option {
  std::string_view name;
  bool is_used;
};

struct Limit {
  std::string_view name;
  int64_t value;
  int64_t most;
};

std::string first_obstacle(std::initializer_list<Option> options,
                           std::initializer_list<Limit> limits) {
  for (const Option& option : options) {
    if (option.is_used) return fmt::format("no Ascend kernel for {}", option.name);
  }
  for (const Limit& limit : limits) {
    if (limit.value <= limit.most) continue;
    return fmt::format("the Ascend kernel takes {} up to {}; got {}", limit.name, limit.most,
                       limit.value);
  }
  return {};
}

/// The Cube multiplies operands of one 16-bit dtype, so x is rounded to that of the weights.
std::string dtype_obstacle(const Tensor& x, DType weights) {
  if (weights != DType::Float16 && weights != DType::BFloat16) {
    return fmt::format("no Ascend kernel for {} weights", dtype_name(weights));
  }
  if (x.dtype() != weights && exact_activations()) {
    return fmt::format("exact activations forbid rounding x to {}", dtype_name(weights));
  }
  return overflows(x, weights) ? "x does not fit float16, the dtype of the weights" : "";
}

}  // namespace

std::string decline_routing(const Tensor& x, const Tensor& router, int64_t top_k,
                            const RoutingOptions& options) {
  const std::string reason =
      first_obstacle({{"score sqrt_softplus", options.score == Score::SqrtSoftplus},
                      {"logit_bias", options.logit_bias.defined()},
                      {"select_bias", options.select_bias.defined()},
                      {"groups", options.top_groups < options.groups},
                      {"H = 0", x.size(1) == 0}},
                     {{"top_k", top_k, moe_ascend::kMaxTopK},
                      {"E", router.size(0), moe_ascend::kMaxRoutedExperts},
                      {"H", x.size(1), moe_ascend::kMaxRowLength},
                      {"T", x.size(0), moe_ascend::kMaxSlots}});
  return reason.empty() ? dtype_obstacle(x, router.dtype()) : reason;
}

std::string decline_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                        const Tensor& down, const ExpertOptions& options) {
  const std::string reason = first_obstacle(
      {{"experts without a gate", !gate.defined()},
       {"an activation other than silu", options.activation != Activation::Silu},
       {"alpha", options.alpha != 1},
       {"clamp", options.clamp.has_value()},
       {"up_offset", options.up_offset != 0},
       {"gate_bias", options.gate_bias.defined()},
       {"up_bias", options.up_bias.defined()},
       {"down_bias", options.down_bias.defined()},
       {"gate_scale", options.gate_scale.defined()},
       {"up_scale", options.up_scale.defined()},
       {"down_scale", options.down_scale.defined()},
       {"weights of mixed dtypes", gate.dtype() != up.dtype() || down.dtype() != up.dtype()}},
      {{"E", up.size(0), moe_ascend::kMaxFfnExperts},
       {"I", up.size(1), moe_ascend::kMaxRowLength},
       {"H", up.size(2), moe_ascend::kMaxRowLength},
       {"K", ids.size(1), moe_ascend::kMaxSlots}});
  return reason.empty() ? dtype_obstacle(x, up.dtype()) : reason;
}

std::string decline_combine(const Tensor& expert_out, const Tensor& ids,
                            const Tensor& /*weights*/) {
  return first_obstacle({}, {{"H", expert_out.size(2), moe_ascend::kMaxRowLength},
                             {"T * K", ids.numel(), moe_ascend::kMaxSlots}});
}

std::string decline_experts(const Tensor& x, const Tensor& ids, const Tensor& /*weights*/,
                            const Tensor& gate, const Tensor& up, const Tensor& down,
                            const ExpertOptions& options, bool /*weight_input*/) {
  return decline_ffn(x, ids, gate, up, down, options);
}

}  // namespace moemesh::ascend
