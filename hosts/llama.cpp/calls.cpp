#include "calls.h"

#include <ggml-backend-impl.h>

#include "buffers.h"

namespace moemesh::llama {
namespace {

/// Spares the other ranks a copy of a model's bias at each call.
void keep_on_ranks(const ggml_tensor& bias, const Packed* stack) {
  const bool is_constant =
      bias.op == GGML_OP_NONE && bias.buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
  if (stack == nullptr || !stack->is_spread() || !is_constant) return;
  check(
      moemesh_weights_keep(stack->weights(), bias.data, static_cast<int64_t>(ggml_nbytes(&bias))));
}

/// One projection's arguments, each of which is null if the model has none.
class Operands {
 public:
  explicit Operands(const Projection& projection) {
    if (projection.weights == nullptr) return;
    const Packed* packed = packed_form(*projection.weights);
    weights_ = {*projection.weights, packed, projection.first_row, projection.rows};
    if (projection.scale != nullptr) scale_ = array_of(*projection.scale, {1});
    if (projection.bias != nullptr) {
      keep_on_ranks(*projection.bias, packed);
      bias_ = array_of(*projection.bias, {1, 0});
      bias_->data = static_cast<char*>(bias_->data) + projection.first_row * bias_->strides[1];
      bias_->shape[1] = projection.rows;
    }
  }

  const moemesh_weights* weights() const { return weights_.get(); }
  const moemesh_array* scale() const { return scale_ ? &*scale_ : nullptr; }
  const moemesh_array* bias() const { return bias_ ? &*bias_ : nullptr; }

 private:
  Weights weights_;
  std::optional<moemesh_array> scale_, bias_;
};

}  // namespace

void run_dense_product(moemesh_context* context, const ggml_tensor& node) {
  const Weights weights(*node.src[0], packed_form(*node.src[0]), 0, node.ne[0]);
  moemesh_array x = array_of(*node.src[1], {3, 2, 1, 0});
  moemesh_array y = array_of(node, {3, 2, 1, 0});
  moemesh_matmul_options options = moemesh_matmul_options_default();
  options.transpose_y = 1;
  check(moemesh_matmul(context, &x, weights.get(), &options, &y));
}

void run_expert_product(moemesh_context* context, const ggml_tensor& node) {
  const ggml_tensor& input = *node.src[1];
  const moemesh_array x = input.ne[1] == 1 ? array_of(input, {2, 0}) : array_of(input, {2, 1, 0});
  const moemesh_array ids = array_of(*node.src[2], {1, 0});
  const Packed* packed = packed_form(*node.src[0]);
  const int64_t rows = packed != nullptr && packed->has_halves() ? node.ne[0] / 2 : node.ne[0];
  for (int64_t first = 0; first < node.ne[0]; first += rows) {
    moemesh_array y = array_of(node, {2, 1, 0});
    y.data = static_cast<float*>(y.data) + first;
    y.shape[2] = rows;
    const Weights weights(*node.src[0], packed, first, rows);
    check(moemesh_grouped_matmul(context, &x, &ids, weights.get(), nullptr, &y));
  }
}

void run_expert_layer(moemesh_context* context, const ExpertLayer& layer,
                      const ggml_tensor& result) {
  const moemesh_array x = array_of(*layer.x, {2, 0});
  const moemesh_array ids = array_of(*layer.ids, {1, 0});
  const Operands gate(layer.gate), up(layer.up), down(layer.down);
  const auto filled = [&](auto options) {
    options.activation = layer.activation;
    options.alpha = layer.alpha;
    options.clamp = layer.clamp;
    options.up_offset = layer.up_offset;
    options.gate_scale = gate.scale();
    options.up_scale = up.scale();
    options.down_scale = down.scale();
    options.gate_bias = gate.bias();
    options.up_bias = up.bias();
    options.down_bias = down.bias();
    return options;
  };
  if (layer.routing_weights == nullptr) {
    const auto options = filled(moemesh_moe_expert_ffn_options_default());
    const moemesh_array y = array_of(result, {2, 1, 0});
    check(moemesh_moe_expert_ffn(context, &x, &ids, gate.weights(), up.weights(), down.weights(),
                                 &options, &y));
    return;
  }
  auto options = filled(moemesh_moe_experts_options_default());
  options.weight_input = layer.weights_input;
  const moemesh_array weights = array_of(*layer.routing_weights, {2, 1});
  const moemesh_array y = array_of(result, {1, 0});
  check(moemesh_moe_experts(context, &x, &ids, &weights, gate.weights(), up.weights(),
                            down.weights(), &options, &y));
}

}  // namespace moemesh::llama
