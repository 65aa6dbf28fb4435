#include "fusion.h"

#include <ggml-impl.h>

#include <algorithm>
#include <optional>

#include "buffers.h"
#include "claims.h"

namespace moemesh::llama {
namespace {

enum class Weighting { Output, Input, None };

bool is_floats(const ggml_tensor* tensor, int64_t ne0, int64_t ne1, int64_t ne2) {
  return tensor->type == GGML_TYPE_F32 && tensor->ne[0] == ne0 && tensor->ne[1] == ne1 &&
         tensor->ne[2] == ne2 && tensor->ne[3] == 1;
}

/// slots * one number for each slot
bool scales_slots(const ggml_tensor* node) {
  return node->op == GGML_OP_MUL && is_floats(node->src[1], 1, node->ne[1], node->ne[2]);
}

bool is_unary(const ggml_tensor* node, ggml_unary_op op) {
  return node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == op;
}

/// What ggml_scale multiplies by; NaN for any other node, or with a bias.
float factor_of(const ggml_tensor* node) {
  const bool scales = node->op == GGML_OP_SCALE && ggml_get_op_params_f32(node, 1) == 0;
  return scales ? ggml_get_op_params_f32(node, 0) : NAN;
}

bool clamps(const ggml_tensor* node, float lowest, float highest) {
  return node->op == GGML_OP_CLAMP && ggml_get_op_params_f32(node, 0) == lowest &&
         ggml_get_op_params_f32(node, 1) == highest;
}

/// One call needs all of its weights here, or all cut alike over the ranks.
bool lie_together(const ExpertLayer& layer) {
  const Packed* down = packed_form(*layer.down.weights);
  return std::ranges::all_of(std::array{&layer.gate, &layer.up, &layer.down},
                             [&](const Projection* part) {
                               if (part->weights == nullptr) return true;
                               const Packed* packed = packed_form(*part->weights);
                               if (packed == nullptr || !packed->is_spread())
                                 return down == nullptr || !down->is_spread();
                               return packed->network() == layer.down.weights &&
                                      packed->has_halves() == (part->rows != part->weights->ne[1]);
                             });
}

/// Reads a layer backwards from its result. Each step takes the nodes that it recognises, and
/// returns their input, or null if they are something else.
class Matcher {
 public:
  std::optional<ExpertLayer> match(const ggml_cgraph& graph, int last_node, Weighting weighting) {
    layer_ = {};
    taken_.clear();
    ggml_tensor* node = graph.nodes[last_node];
    if (weighting != Weighting::None) node = sum(node);
    if (node != nullptr && weighting == Weighting::Output) node = routing_weights(node);
    if (node != nullptr) node = projection(node, layer_.down);
    if (node != nullptr) node = activation(node);
    if (node != nullptr && weighting == Weighting::Input) node = weighted_input(node);
    if (node == nullptr || node->ne[1] != 1 || !lie_together(layer_)) return std::nullopt;
    layer_.x = node;
    return locate(graph, last_node) ? std::optional(layer_) : std::nullopt;
  }

 private:
  /// Returns the node's first source.
  ggml_tensor* take(ggml_tensor* node) {
    taken_.push_back(node);
    return node->src[0];
  }

  bool uses_the_ids(ggml_tensor* ids) {
    if (layer_.ids == nullptr) layer_.ids = ids;
    return layer_.ids == ids;
  }

  /// ((slot 0 + slot 1) + slot 2) ..., or a copy of the only slot.
  ggml_tensor* sum(ggml_tensor* node) {
    if (node->op != GGML_OP_ADD && node->op != GGML_OP_CONT) return nullptr;
    const ggml_tensor* result = node;
    ggml_tensor* slots = node->src[node->op == GGML_OP_ADD ? 1 : 0]->view_src;
    if (slots == nullptr || !is_floats(result, slots->ne[0], slots->ne[2], 1)) return nullptr;
    const auto takes_slot = [&](ggml_tensor* view, int64_t slot) {
      return view->op == GGML_OP_VIEW && take(view) == slots && ggml_are_same_shape(view, result) &&
             view->nb[1] == slots->nb[2] && view->view_offs == slot * slots->nb[1];
    };
    if (node->op == GGML_OP_CONT) node = take(node);
    for (int64_t slot = slots->ne[1] - 1; slot > 0; --slot) {
      if (node->op != GGML_OP_ADD || !takes_slot(node->src[1], slot)) return nullptr;
      node = take(node);
    }
    return takes_slot(node, 0) ? slots : nullptr;
  }

  ggml_tensor* routing_weights(ggml_tensor* node) {
    if (!scales_slots(node)) return nullptr;
    layer_.routing_weights = node->src[1];
    return take(node);
  }

  /// Llama 4 repeats each token for its experts, and weights the copies.
  ggml_tensor* weighted_input(ggml_tensor* node) {
    if (node->ne[1] != layer_.ids->ne[0]) return nullptr;
    ggml_tensor* copies = routing_weights(node);
    if (copies == nullptr || copies->op != GGML_OP_REPEAT) return nullptr;
    layer_.weights_input = true;
    return is_floats(copies->src[0], node->ne[0], 1, node->ne[2]) ? take(copies) : nullptr;
  }

  /// bias + rescale * scale * (weights @ (x / rescale)), where all but the product are optional.
  ggml_tensor* projection(ggml_tensor* node, Projection& found) {
    if (node->op == GGML_OP_ADD_ID) {
      if (!uses_the_ids(node->src[2])) return nullptr;
      found.bias = node->src[1];
      node = take(node);
    }
    ggml_tensor* rescale = nullptr;
    if (scales_slots(node) && is_unary(node->src[1], GGML_UNARY_OP_EXP)) {
      rescale = node->src[1];
      node = take(node);
    }
    if (scales_slots(node)) {
      found.scale = expert_scales(node->src[1]);
      if (found.scale == nullptr) return nullptr;
      node = take(node);
    }
    if (node->op != GGML_OP_MUL_MAT_ID || !is_product(*node) || !uses_the_ids(node->src[2])) {
      return nullptr;
    }
    found.weights = take(node);
    found.rows = found.weights->ne[1];
    const int64_t experts = found.weights->ne[2];
    if ((found.bias != nullptr && !is_floats(found.bias, found.rows, experts, 1)) ||
        (found.scale != nullptr && !is_floats(found.scale, 1, experts, 1))) {
      return nullptr;
    }
    return rescale == nullptr ? node->src[1] : rescaled_input(node->src[1], rescale);
  }

  /// The experts' scales are repeated for each token, and then looked up by the ids.
  ggml_tensor* expert_scales(ggml_tensor* node) {
    if (node->op != GGML_OP_GET_ROWS || !uses_the_ids(node->src[1])) return nullptr;
    ggml_tensor* copies = take(node);
    return copies->op == GGML_OP_REPEAT ? take(copies) : nullptr;
  }

  /// Some models divide a product's input by a function of itself and multiply the result back, to
  /// keep a GPU's float16 from overflowing. That cancels, and our activations cannot overflow.
  ggml_tensor* rescaled_input(ggml_tensor* node, ggml_tensor* rescale) {
    if (node->op != GGML_OP_DIV || node->src[1] != rescale) return nullptr;
    ggml_tensor* input = take(node);
    while (rescale != input) {
      if (rescale == nullptr || rescale->src[1] != nullptr) return nullptr;
      rescale = take(rescale);
    }
    return input;
  }

  ggml_tensor* activation(ggml_tensor* node) {
    if (node->op == GGML_OP_GLU) return gated_activation(node);
    if (node->op == GGML_OP_MUL) {
      return node->src[0]->op == GGML_OP_CLAMP ? capped_silu(node) : situ(node);
    }
    if (node->op == GGML_OP_SQR && is_unary(node->src[0], GGML_UNARY_OP_RELU)) {
      layer_.activation = MOEMESH_ACTIVATION_RELU2;
      node = take(node);
    } else if (is_unary(node, GGML_UNARY_OP_GELU)) {
      layer_.activation = MOEMESH_ACTIVATION_GELU_TANH;
    } else if (!is_unary(node, GGML_UNARY_OP_SILU)) {
      return nullptr;
    }
    return projection(take(node), layer_.up);
  }

  ggml_tensor* gated_activation(ggml_tensor* node) {
    const bool is_swapped = ggml_get_op_params_i32(node, 1) != 0;
    if (node->src[1] == nullptr || is_swapped) return nullptr;
    switch (ggml_get_glu_op(node)) {
      case GGML_GLU_OP_SWIGLU:
        break;
      case GGML_GLU_OP_GEGLU:
        layer_.activation = MOEMESH_ACTIVATION_GELU_TANH;
        break;
      case GGML_GLU_OP_SWIGLU_OAI:
        layer_.alpha = ggml_get_op_params_f32(node, 2);
        layer_.up_offset = 1;
        [[fallthrough]];
      case GGML_GLU_OP_SWIGLU_CLAMP:
        layer_.clamp = ggml_get_op_params_f32(node, 3);
        break;
      default:
        return nullptr;
    }
    return gate_and_up(take(node), node->src[1]);
  }

  /// min(silu(gate), limit) * clamp(up, -limit, limit)
  ggml_tensor* capped_silu(ggml_tensor* node) {
    ggml_tensor* capped = take(node);
    const float limit = ggml_get_op_params_f32(capped, 1);
    if (!(limit > 0) || !clamps(capped, -INFINITY, limit) || !clamps(node->src[1], -limit, limit) ||
        !is_unary(capped->src[0], GGML_UNARY_OP_SILU)) {
      return nullptr;
    }
    layer_.activation = MOEMESH_ACTIVATION_CAPPED_SILU;
    layer_.clamp = limit;
    return gate_and_up(take(take(capped)), take(node->src[1]));
  }

  /// soft_limit(gate) * sigmoid(gate) * up, where up may have a soft limit too.
  ggml_tensor* situ(ggml_tensor* node) {
    ggml_tensor* product = take(node);
    if (product->op != GGML_OP_MUL || !is_unary(product->src[1], GGML_UNARY_OP_SIGMOID)) {
      return nullptr;
    }
    ggml_tensor* gate = soft_limit(take(product), layer_.alpha);
    ggml_tensor* up = node->src[1];
    if (up->op == GGML_OP_SCALE) up = soft_limit(up, layer_.clamp);
    if (up == nullptr || gate != take(product->src[1])) return nullptr;
    layer_.activation = MOEMESH_ACTIVATION_SITU;
    return gate_and_up(gate, up);
  }

  /// limit * tanh(x / limit)
  ggml_tensor* soft_limit(ggml_tensor* node, double& limit) {
    const float outer = factor_of(node);
    if (!(outer > 0) || !is_unary(node->src[0], GGML_UNARY_OP_TANH)) return nullptr;
    limit = outer;
    ggml_tensor* inner = take(take(node));
    return factor_of(inner) == 1 / outer ? take(inner) : nullptr;
  }

  ggml_tensor* gate_and_up(ggml_tensor* gate, ggml_tensor* up) {
    if (gate->op == GGML_OP_VIEW) return halves(gate, up);
    ggml_tensor* x = projection(gate, layer_.gate);
    return x != nullptr && projection(up, layer_.up) == x ? x : nullptr;
  }

  /// Gate and up as the two halves of one product.
  ggml_tensor* halves(ggml_tensor* gate, ggml_tensor* up) {
    ggml_tensor* both = gate->src[0];
    const int64_t rows = both->ne[0] / 2;
    const auto takes_half = [&](ggml_tensor* view, int64_t half) {
      return view->op == GGML_OP_VIEW && take(view) == both &&
             is_floats(view, rows, both->ne[1], both->ne[2]) && view->nb[1] == both->nb[1] &&
             view->nb[2] == both->nb[2] && view->view_offs == half * rows * sizeof(float);
    };
    if (both->ne[0] % (2 * Weights::kRowsPerPanel) != 0) return nullptr;
    if (!takes_half(gate, 0) || !takes_half(up, 1)) return nullptr;
    ggml_tensor* x = projection(both, layer_.gate);
    layer_.gate.rows = rows;
    layer_.up = layer_.gate;
    layer_.up.first_row = rows;
    return x;
  }

  int uses_by_taken_nodes(const ggml_tensor* node) const {
    int uses = 0;
    for (const ggml_tensor* user : taken_) {
      for (int source = 0; source < 3; ++source) uses += user->src[source] == node;
    }
    return uses;
  }

  /// The taken nodes must stand together in this graph, and only the last may be read elsewhere.
  bool locate(const ggml_cgraph& graph, int last_node) {
    size_t missing = taken_.size();
    for (int index = last_node; index >= 0; --index) {
      const ggml_tensor* node = graph.nodes[index];
      if (std::ranges::find(taken_, node) == taken_.end()) {
        if (ggml_op_is_empty(node->op)) continue;
        return false;
      }
      const bool is_read_elsewhere =
          (node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0 ||
          ggml_node_get_use_count(&graph, index) != uses_by_taken_nodes(node);
      const bool writes_in_place = node->view_src != nullptr && node->op != GGML_OP_VIEW;
      const bool is_skipped = (node->flags & GGML_TENSOR_FLAG_COMPUTE) == 0;
      if ((index != last_node && is_read_elsewhere) || writes_in_place || is_skipped) return false;
      if (--missing == 0) {
        layer_.first_node = index;
        layer_.last_node = last_node;
        return true;
      }
    }
    return false;
  }

  ExpertLayer layer_;
  std::vector<const ggml_tensor*> taken_;
};

}  // namespace

std::vector<ExpertLayer> find_expert_layers(const ggml_cgraph& graph) {
  std::vector<ExpertLayer> layers;
  Matcher matcher;
  // Backwards, so that the longest match comes first.
  for (int index = graph.n_nodes - 1; index >= 0; --index) {
    for (const Weighting weighting : {Weighting::Output, Weighting::Input, Weighting::None}) {
      if (const auto layer = matcher.match(graph, index, weighting)) {
        layers.insert(layers.begin(), *layer);
        index = layer->first_node;
        break;
      }
    }
  }
  return layers;
}

}  // namespace moemesh::llama
