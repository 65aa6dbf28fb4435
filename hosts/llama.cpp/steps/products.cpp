// The calls that multiply by weights.
#include "../weight_store.h"
#include "experts.h"

namespace moemesh::llama {
namespace {

/// One projection's operands, each of which is null if the model has none.
struct ProjectionOperands {
  ProjectionOperands(const Projection& projection, Calls& calls) {
    if (projection.weights == nullptr) return;
    weights = calls.weights(*projection.weights, projection.first_row, projection.rows);
    if (projection.scale != nullptr) scale = calls.array(*projection.scale, {1});
    if (projection.bias == nullptr) return;
    moemesh_array part = array_of(*projection.bias, {1, 0});
    part.data = static_cast<char*>(part.data) + projection.first_row * part.strides[1];
    part.shape[1] = projection.rows;
    bias = calls.array(*projection.bias, part);
  }

  const moemesh_weights* weights = nullptr;
  Calls::Array scale = nullptr;
  Calls::Array bias = nullptr;
};

void translate_dense_product(const Tensor& node, Calls& calls) {
  const Calls::Array x = calls.array(*node.src[1]);
  const moemesh_weights* weights = calls.weights(*node.src[0], 0, node.ne[0]);
  moemesh_matmul_options options = moemesh_matmul_options_default();
  options.transpose_y = 1;
  calls.call(MOEMESH_OP(matmul), options, calls.array(node), x, weights);
}

void translate_expert_product(const Tensor& node, Calls& calls) {
  const Tensor& input = *node.src[1];
  const Calls::Array x =
      input.ne[1] == 1 ? calls.array(input, {2, 0}) : calls.array(input, {2, 1, 0});
  const Calls::Array ids = calls.array(*node.src[2], {1, 0});
  const Packed* packed = weight_store().state_of(*node.src[0]).packed;
  const int64_t rows = packed != nullptr && packed->has_halves() ? node.ne[0] / 2 : node.ne[0];
  for (int64_t first = 0; first < node.ne[0]; first += rows) {
    moemesh_array y = array_of(node, {2, 1, 0});
    y.data = static_cast<float*>(y.data) + first;
    y.shape[2] = rows;
    const moemesh_weights* weights = calls.weights(*node.src[0], first, rows);
    calls.call(MOEMESH_PLAIN_OP(grouped_matmul), calls.array(node, y), x, ids, weights);
  }
}

void translate_layer(const ExpertLayer& layer, const Tensor& result, Calls& calls) {
  const Calls::Array x = calls.array(*layer.x, {2, 0});
  const Calls::Array ids = calls.array(*layer.ids, {1, 0});
  const ProjectionOperands gate(layer.gate, calls);
  const ProjectionOperands up(layer.up, calls);
  const ProjectionOperands down(layer.down, calls);
  const auto filled = [&](auto options) {
    options.activation = layer.activation;
    options.alpha = layer.alpha;
    options.clamp = layer.clamp;
    options.up_offset = layer.up_offset;
    options.gate_scale = gate.scale;
    options.up_scale = up.scale;
    options.down_scale = down.scale;
    options.gate_bias = gate.bias;
    options.up_bias = up.bias;
    options.down_bias = down.bias;
    return options;
  };
  if (layer.routing_weights == nullptr) {
    return calls.call(MOEMESH_OP(moe_expert_ffn), filled(moemesh_moe_expert_ffn_options_default()),
                      calls.array(result, {2, 1, 0}), x, ids, gate.weights, up.weights,
                      down.weights);
  }
  auto options = filled(moemesh_moe_experts_options_default());
  options.weight_input = layer.weights_input ? 1 : 0;
  const Calls::Array weights = calls.array(*layer.routing_weights, {2, 1});
  calls.call(MOEMESH_OP(moe_experts), options, calls.array(result, {1, 0}), x, ids, weights,
             gate.weights, up.weights, down.weights);
}

}  // namespace

std::optional<Step> match_product(const Tensor& node) {
  if (!is_reachable_product(node)) return std::nullopt;
  const Tensor* ids = node.src[2];
  return Step{
      .results = {&node},
      .translate = std::bind_front(
          ids != nullptr ? translate_expert_product : translate_dense_product, std::cref(node)),
      .role = ids != nullptr ? Step::Role::ExpertProduct : Step::Role::DenseProduct,
      .weights = {node.src[0]},
      .ids = ids};
}

Step step_of_layer(const ExpertLayer& layer, const Tensor& result) {
  Step step{
      .results = {&result},
      .translate = std::bind_front(translate_layer, layer, std::cref(result)),
      .role = layer.routing_weights != nullptr ? Step::Role::ExpertLayer : Step::Role::PartOfLayer,
      .weights = {layer.gate.weights, layer.up.weights, layer.down.weights},
      .ids = layer.ids};
  if (layer.gate.weights == nullptr || layer.gate.weights == layer.up.weights) {
    step.weights.erase(step.weights.begin());
  }
  return step;
}

Step step_of_sum(const Tensor& slots, const Tensor& routing_weights, const Tensor& result) {
  const auto translate = [&](Calls& calls) {
    // The real ids may be gone. They would only say which slots to skip, and those hold zeros.
    const Calls::Array ids =
        calls.constant(std::vector<int32_t>(slots.ne[1]), {slots.ne[2], slots.ne[1]});
    const Calls::Array outputs = calls.array(slots, {2, 1, 0});
    const Calls::Array weights = calls.array(routing_weights, {2, 1});
    calls.call(MOEMESH_PLAIN_OP(moe_combine), calls.array(result, {1, 0}), outputs, ids, weights);
  };
  return {{&result}, translate, Step::Role::SlotSum};
}

}  // namespace moemesh::llama
