// Shape functions of the MoE ops.
#include <cmath>

#include "core/check.h"
#include "meta/infer.h"
#include "meta/require.h"

namespace moemesh::meta {
namespace {

template <class Enum>
void require_known(std::string_view name, Enum value) {
  const auto number = static_cast<size_t>(value);
  if (number >= value_names(value).size()) fail("{} has no value number {}", name, number);
}

void require_tokens(const Tensor& x) {
  require_float("x", x);
  require_shape("x", x, "[T, H]", {kAnySize, kAnySize});
}

void require_ids(const Tensor& ids, int64_t tokens, int64_t slots) {
  require_indices("ids", ids);
  require_shape("ids", ids, "[T, K]", {tokens, slots});
}

void require_slot_weights(const Tensor& weights, const Tensor& ids) {
  require_float("weights", weights);
  require_shape("weights", weights, "[T, K]", {ids.size(0), ids.size(1)});
}

void require_choice(int64_t experts, int64_t top_k, const RoutingOptions& options) {
  if (top_k < 1 || top_k > experts) fail("top_k must be from 1 to E = {}; got {}", experts, top_k);
  if (options.groups < 1 || experts % options.groups != 0) {
    fail("groups must divide E = {}; got {}", experts, options.groups);
  }
  if (options.top_groups < 1 || options.top_groups > options.groups) {
    fail("top_groups must be from 1 to groups = {}; got {}", options.groups, options.top_groups);
  }
  const int64_t eligible = experts / options.groups * options.top_groups;
  if (top_k > eligible) {
    fail("top_k must be at most the {} experts of top_groups = {} of {} groups; got {}", eligible,
         options.top_groups, options.groups, top_k);
  }
}

void require_experts(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                     const Tensor& down, const ExpertOptions& options) {
  require_tokens(x);
  require_ids(ids, x.size(0), kAnySize);
  const int64_t hidden = x.size(1);
  require_weight("up", up);
  require_shape("up", up, "[E, I, H]", {kAnySize, kAnySize, hidden});
  const int64_t experts = up.size(0);
  const int64_t width = up.size(1);
  if (gate.defined()) {
    require_weight("gate", gate);
    require_shape("gate", gate, "[E, I, H]", {experts, width, hidden});
  } else if (options.gate_bias.defined() || options.gate_scale.defined()) {
    fail("{} needs a gate; got none", options.gate_bias.defined() ? "gate_bias" : "gate_scale");
  }
  require_weight("down", down);
  require_shape("down", down, "[E, H, I]", {experts, hidden, width});
  require_optional("gate_bias", options.gate_bias, "[E, I]", {experts, width});
  require_optional("up_bias", options.up_bias, "[E, I]", {experts, width});
  require_optional("down_bias", options.down_bias, "[E, H]", {experts, hidden});
  require_optional("gate_scale", options.gate_scale, "[E]", {experts});
  require_optional("up_scale", options.up_scale, "[E]", {experts});
  require_optional("down_scale", options.down_scale, "[E]", {experts});
  require_known("activation", options.activation);
  require_finite("alpha", options.alpha);
  if (options.activation == Activation::Situ && !(options.alpha >= 1e-30F)) {
    fail("alpha must be above 0 for situ; got {}", options.alpha);
  }
  require_finite("up_offset", options.up_offset);
  if (const float limit = options.clamp.value_or(1); std::isnan(limit) || limit <= 0) {
    fail("clamp must be above 0, or none; got {}", limit);
  }
}

}  // namespace

Specs moe_routing_topk(const Tensor& x, const Tensor& router, int64_t top_k,
                       const RoutingOptions& options) {
  require_tokens(x);
  require_weight("router", router);
  require_shape("router", router, "[E, H]", {kAnySize, x.size(1)});
  const int64_t experts = router.size(0);
  require_choice(experts, top_k, options);
  require_optional("logit_bias", options.logit_bias, "[E]", {experts});
  require_optional("select_bias", options.select_bias, "[E]", {experts});
  require_known("score", options.score);
  require_known("group_score", options.group_score);
  require_finite("scale", options.scale);
  require_finite("renormalize_epsilon", options.renormalize_epsilon);
  if (options.renormalize_epsilon < 0) {
    fail("renormalize_epsilon must not be negative; got {}", options.renormalize_epsilon);
  }
  const Dims slots{x.size(0), top_k};
  return {{slots, DType::Int32}, {slots, DType::Float32}};
}

Specs moe_expert_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                     const Tensor& down, const ExpertOptions& options) {
  require_experts(x, ids, gate, up, down, options);
  return {{{x.size(0), ids.size(1), x.size(1)}, x.dtype()}};
}

Specs moe_combine(const Tensor& expert_out, const Tensor& ids, const Tensor& weights) {
  require_float("expert_out", expert_out);
  require_shape("expert_out", expert_out, "[T, K, H]", {kAnySize, kAnySize, kAnySize});
  require_ids(ids, expert_out.size(0), expert_out.size(1));
  require_slot_weights(weights, ids);
  return {{{expert_out.size(0), expert_out.size(2)}, expert_out.dtype()}};
}

Specs moe_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate,
                  const Tensor& up, const Tensor& down, const ExpertOptions& options,
                  bool /*weight_input*/) {
  require_experts(x, ids, gate, up, down, options);
  require_slot_weights(weights, ids);
  return {{x.shape(), x.dtype()}};
}

Specs grouped_matmul(const Tensor& x, const Tensor& ids, const Tensor& w) {
  require_float("x", x);
  if (x.ndim() != 2 && x.ndim() != 3) {
    fail("x must have shape [T, in] or [T, K, in]; got {}", describe(x));
  }
  require_ids(ids, x.size(0), x.ndim() == 3 ? x.size(1) : kAnySize);
  require_weight("w", w);
  require_shape("w", w, "[E, out, in]", {kAnySize, kAnySize, x.size(-1)});
  return {{{x.size(0), ids.size(1), w.size(1)}, x.dtype()}};
}

}  // namespace moemesh::meta
