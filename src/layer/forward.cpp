#include "layer/forward.h"

#include <algorithm>

#include "core/check.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::layer {
namespace {

/// Every token goes to expert 0, with weight 1 or with the sigmoid of a router of one row.
MoeRoutingTopkResult route_to_shared(const LayerSpec& spec, const Tensor& x) {
  if (spec.shared_router.defined()) {
    return moe_routing_topk(x, spec.shared_router, 1,
                            {.score = Score::Sigmoid, .renormalize = false});
  }
  // A softmax of one logit is 1. A device computes that, where it would have to wait for an upload.
  if (const Tensor& router = spec.router; router.device() != Device{}) {
    if (router.is_distributed()) return moe_routing_topk(x, DistTensor(router).slice(0, 0, 1), 1);
    return moe_routing_topk(x, router.slice(0, 0, 1), 1);
  }
  static constexpr float kOne = 1.0F;
  const Shape shape = {x.size(0), 1};
  return {Tensor::zeros(shape, DType::Int32),
          Tensor::view(&kOne, {}, DType::Float32).broadcast_to(shape).clone()};
}

Tensor shared_expert(const LayerSpec& spec, const Tensor& x) {
  const auto [ids, weights] = route_to_shared(spec, x);
  ExpertOptions options = spec.expert_options;
  options.gate_bias = options.up_bias = options.down_bias = {};
  if (spec.shared_clamp) options.clamp = spec.shared_clamp;
  options.gate_scale = spec.shared_gate_scale;
  options.up_scale = spec.shared_up_scale;
  options.down_scale = spec.shared_down_scale;
  return moe_experts(x, ids, weights, spec.shared.gate, spec.shared.up, spec.shared.down, options);
}

Tensor normed(const LayerSpec& spec, const Tensor& x, const Tensor& weight) {
  return weight.defined() ? rms_norm(x, weight, spec.norm_epsilon) : x;
}

}  // namespace

MoeRoutingTopkResult route(const LayerSpec& spec, const Tensor& x) {
  if (spec.token_experts.defined()) {
    fail("MoeLayer: layer {} chooses its experts by token id, so it needs token_ids", spec.layer);
  }
  return moe_routing_topk(normed(spec, x, spec.router_norm), spec.router, spec.top_k, spec.routing);
}

MoeRoutingTopkResult route_by_table(const LayerSpec& spec, const Tensor& x,
                                    const Tensor& token_ids) {
  const RoutingOptions& options = spec.routing;
  const int64_t experts = spec.num_experts();
  const auto [ranked, ranked_scores] = moe_routing_topk(
      normed(spec, x, spec.router_norm), spec.router, experts,
      {.score = options.score, .renormalize = false, .logit_bias = options.logit_bias});
  const Tensor order = ranked.to(Device{});
  const Tensor scores = ranked_scores.to(Device{});
  const Tensor tokens = token_ids.to(Device{}).to(DType::Int64).clone();
  const Tensor ids = Tensor::empty({x.size(0), spec.top_k}, DType::Int32);
  const Tensor weights = Tensor::empty(ids.shape(), DType::Float32);
  for (int64_t row = 0; row < x.size(0); ++row) {
    const int64_t token = tokens.data<int64_t>()[row];
    if (token < 0 || token >= spec.token_experts.size(0)) {
      fail("MoeLayer: token_ids must be in 0..{}; got {}", spec.token_experts.size(0) - 1, token);
    }
    const int32_t* all = order.data<int32_t>() + row * experts;
    float* own = weights.data<float>() + row * spec.top_k;
    float sum = options.renormalize_epsilon;
    for (int64_t slot = 0; slot < spec.top_k; ++slot) {
      const int64_t id = spec.token_experts.data<int64_t>()[token * spec.top_k + slot];
      const int32_t* place = std::find(all, all + experts, id);
      if (place == all + experts) {
        fail("MoeLayer: token_experts sends token {} to expert {} of {}", token, id, experts);
      }
      ids.data<int32_t>()[row * spec.top_k + slot] = *place;
      sum += own[slot] = scores.data<float>()[place - order.data<int32_t>()];
    }
    for (int64_t slot = 0; slot < spec.top_k; ++slot) {
      own[slot] *= options.scale / (options.renormalize && sum != 0 ? sum : 1);
    }
  }
  return {ids.to(x.device()), weights.to(x.device())};
}

Tensor routed_experts(const LayerSpec& spec, const Tensor& x, const Tensor& ids,
                      const Tensor& weights, const Tensor& out) {
  const auto& [gate, up, down] = spec.experts;
  const bool projects_back = spec.latent_out.defined();
  const Tensor input = spec.latent_in.defined() ? matmul(x, spec.latent_in, false, true) : x;
  const Tensor y = moe_experts_out(projects_back ? Tensor() : out, input, ids, weights, gate, up,
                                   down, spec.expert_options, spec.weight_input);
  return projects_back
             ? matmul_out(out, normed(spec, y, spec.latent_norm), spec.latent_out, false, true)
             : y;
}

Tensor forward(const LayerSpec& spec, const Tensor& x, const MoeRoutingTopkResult& routing,
               const Tensor& out) {
  const Tensor input = normed(spec, x, spec.experts_norm);
  const auto& [ids, weights] = routing;
  if (!spec.shared.up.defined()) return routed_experts(spec, input, ids, weights, out);
  const Tensor y = routed_experts(spec, input, ids, weights);
  return add_out(out, y, shared_expert(spec, x));
}

}  // namespace moemesh::layer
