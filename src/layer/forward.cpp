#include "layer/forward.h"

namespace moemesh::layer {
namespace {

/// Every token goes to expert 0, with weight 1 or with the sigmoid of a router of one row.
MoeRoutingTopkResult route_to_shared(const LayerSpec& spec, const Tensor& x) {
  if (spec.shared_router.defined()) {
    return moe_routing_topk(x, spec.shared_router, 1,
                            {.score = Score::Sigmoid, .renormalize = false});
  }
  static constexpr float kOne = 1.0F;
  const Shape shape = {x.size(0), 1};
  return {Tensor::zeros(shape, DType::Int32).to(x.device()),
          Tensor::view(&kOne, {}, DType::Float32).broadcast_to(shape).clone().to(x.device())};
}

Tensor shared_expert(const LayerSpec& spec, const Tensor& x) {
  const auto [ids, weights] = route_to_shared(spec, x);
  ExpertOptions options = spec.expert_options;
  options.gate_bias = options.up_bias = options.down_bias = {};
  options.gate_scale = spec.shared_gate_scale;
  options.up_scale = spec.shared_up_scale;
  options.down_scale = spec.shared_down_scale;
  return moe_experts(x, ids, weights, spec.shared.gate, spec.shared.up, spec.shared.down, options);
}

Tensor project(const Tensor& x, const Tensor& weight) {
  return weight.defined() ? matmul(x, weight, false, true) : x;
}

}  // namespace

MoeRoutingTopkResult route(const LayerSpec& spec, const Tensor& x) {
  return moe_routing_topk(x, spec.router, spec.top_k, spec.routing);
}

Tensor routed_experts(const LayerSpec& spec, const Tensor& x, const Tensor& ids,
                      const Tensor& weights) {
  const ExpertWeights& experts = spec.experts;
  const Tensor y = moe_experts(project(x, spec.latent_in), ids, weights, experts.gate, experts.up,
                               experts.down, spec.expert_options, spec.weight_input);
  return project(y, spec.latent_out);
}

Tensor forward(const LayerSpec& spec, const Tensor& x) {
  const auto [ids, weights] = route(spec, x);
  const Tensor y = routed_experts(spec, x, ids, weights);
  return spec.shared.up.defined() ? add(y, shared_expert(spec, x)) : y;
}

}  // namespace moemesh::layer
