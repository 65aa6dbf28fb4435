#include "layer/forward.h"

namespace moemesh::layer {
namespace {

/// Every token goes to expert 0, with weight 1 or with the sigmoid of a router of one row.
MoeRoutingTopkResult route_to_shared(const LayerSpec& spec, const Tensor& x) {
  if (spec.shared_router.defined()) {
    return moe_routing_topk(x, spec.shared_router, 1,
                            {.score = Score::Sigmoid, .renormalize = false});
  }
  // A softmax of one logit is 1. A device computes that, where it would have to wait for an upload.
  if (spec.router.device() != Device{}) return moe_routing_topk(x, spec.router.slice(0, 0, 1), 1);
  static constexpr float kOne = 1.0F;
  const Shape shape = {x.size(0), 1};
  return {Tensor::zeros(shape, DType::Int32),
          Tensor::view(&kOne, {}, DType::Float32).broadcast_to(shape).clone()};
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

}  // namespace

MoeRoutingTopkResult route(const LayerSpec& spec, const Tensor& x) {
  return moe_routing_topk(x, spec.router, spec.top_k, spec.routing);
}

Tensor routed_experts(const LayerSpec& spec, const Tensor& x, const Tensor& ids,
                      const Tensor& weights, const Tensor& out) {
  const auto& [gate, up, down] = spec.experts;
  const bool projects_back = spec.latent_out.defined();
  const Tensor input = spec.latent_in.defined() ? matmul(x, spec.latent_in, false, true) : x;
  const Tensor y = moe_experts_out(projects_back ? Tensor() : out, input, ids, weights, gate, up,
                                   down, spec.expert_options, spec.weight_input);
  return projects_back ? matmul_out(out, y, spec.latent_out, false, true) : y;
}

Tensor forward(const LayerSpec& spec, const Tensor& x, const Tensor& out) {
  const auto [ids, weights] = route(spec, x);
  if (!spec.shared.up.defined()) return routed_experts(spec, x, ids, weights, out);
  const Tensor y = routed_experts(spec, x, ids, weights);
  return add_out(out, y, shared_expert(spec, x));
}

}  // namespace moemesh::layer
