#include "translation.h"

#include "buffers.h"
#include "weight_store.h"

// Both functions of an op.
#define MOEMESH_OP(name) moemesh_##name, moemesh_record_##name

namespace moemesh::llama {
namespace {

/// Spares the other ranks a copy of a model's bias at each call.
void keep_on_ranks(const Tensor& bias, const Tensor& weights) {
  const Packed* stack = weight_store().state_of(weights).packed;
  if (stack == nullptr || !stack->is_spread() || bias.op != 0 || !is_model_weight(bias)) return;
  check(
      moemesh_weights_keep(stack->weights(), bias.data, static_cast<int64_t>(ggml::nbytes(&bias))));
}

/// One projection's operands, each of which is null if the model has none.
struct ProjectionOperands {
  ProjectionOperands(const Projection& projection, Calls& calls) {
    if (projection.weights == nullptr) return;
    weights = calls.weights(*projection.weights, projection.first_row, projection.rows);
    if (projection.scale != nullptr) scale = calls.array(array_of(*projection.scale, {1}));
    if (projection.bias == nullptr) return;
    keep_on_ranks(*projection.bias, *projection.weights);
    moemesh_array part = array_of(*projection.bias, {1, 0});
    part.data = static_cast<char*>(part.data) + projection.first_row * part.strides[1];
    part.shape[1] = projection.rows;
    bias = calls.array(part);
  }

  const moemesh_weights* weights = nullptr;
  const moemesh_array* scale = nullptr;
  const moemesh_array* bias = nullptr;
};

void translate_dense_product(const Tensor& node, Calls& calls) {
  const moemesh_array* x = calls.array(array_of(*node.src[1], {3, 2, 1, 0}));
  const moemesh_weights* weights = calls.weights(*node.src[0], 0, node.ne[0]);
  moemesh_matmul_options options = moemesh_matmul_options_default();
  options.transpose_y = 1;
  calls.call(MOEMESH_OP(matmul), options, calls.array(array_of(node, {3, 2, 1, 0})), x, weights);
}

void translate_expert_product(const Tensor& node, Calls& calls) {
  const Tensor& input = *node.src[1];
  const moemesh_array* x =
      calls.array(input.ne[1] == 1 ? array_of(input, {2, 0}) : array_of(input, {2, 1, 0}));
  const moemesh_array* ids = calls.array(array_of(*node.src[2], {1, 0}));
  const Packed* packed = weight_store().state_of(*node.src[0]).packed;
  const int64_t rows = packed != nullptr && packed->has_halves() ? node.ne[0] / 2 : node.ne[0];
  for (int64_t first = 0; first < node.ne[0]; first += rows) {
    moemesh_array y = array_of(node, {2, 1, 0});
    y.data = static_cast<float*>(y.data) + first;
    y.shape[2] = rows;
    const moemesh_weights* weights = calls.weights(*node.src[0], first, rows);
    calls.call(MOEMESH_OP(grouped_matmul), moemesh_grouped_matmul_options_default(), calls.array(y),
               x, ids, weights);
  }
}

void translate_work(const Product& /*product*/, const Tensor& node, Calls& calls) {
  node.src[2] == nullptr ? translate_dense_product(node, calls)
                         : translate_expert_product(node, calls);
}

void translate_work(const ExpertLayer& layer, const Tensor& result, Calls& calls) {
  const moemesh_array* x = calls.array(array_of(*layer.x, {2, 0}));
  const moemesh_array* ids = calls.array(array_of(*layer.ids, {1, 0}));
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
                      calls.array(array_of(result, {2, 1, 0})), x, ids, gate.weights, up.weights,
                      down.weights);
  }
  auto options = filled(moemesh_moe_experts_options_default());
  options.weight_input = layer.weights_input ? 1 : 0;
  const moemesh_array* weights = calls.array(array_of(*layer.routing_weights, {2, 1}));
  calls.call(MOEMESH_OP(moe_experts), options, calls.array(array_of(result, {1, 0})), x, ids,
             weights, gate.weights, up.weights, down.weights);
}

void translate_work(const SlotSum& sum, const Tensor& result, Calls& calls) {
  // ggml may have reused the memory of the real ids. They would only say which slots to skip, and
  // those hold zeros.
  static std::array<int32_t, SlotSum::kMostSlots> zeros{};
  const moemesh_array ids = {
      zeros.data(), MOEMESH_INT32, 2, {sum.slots->ne[2], sum.slots->ne[1]}, {0, sizeof zeros[0]}};
  const moemesh_array* slots = calls.array(array_of(*sum.slots, {2, 1, 0}));
  const moemesh_array* weights = calls.array(array_of(*sum.routing_weights, {2, 1}));
  calls.call(MOEMESH_OP(moe_combine), moemesh_moe_combine_options_default(),
             calls.array(array_of(result, {1, 0})), slots, calls.array(ids), weights);
}

}  // namespace

void translate(const Step& step, Calls& calls) {
  if (step.result->count() == 0) return;
  std::visit([&](const auto& work) { translate_work(work, *step.result, calls); }, step.work);
}

}  // namespace moemesh::llama
