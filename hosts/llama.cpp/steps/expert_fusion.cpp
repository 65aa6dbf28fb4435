// Finds the nodes that llama.cpp's build_moe_ffn emits, and that one call of the library can
// replace.
#include <algorithm>

#include "../weight_store.h"
#include "experts.h"

namespace moemesh::llama {
namespace {

/// slots * one number for each slot
bool scales_slots(const Tensor* node) {
  return is(node, Op::Mul) && is_floats(node->src[1], 1, node->ne[1], node->ne[2]);
}

/// What ggml_scale multiplies by; NaN for any other node.
float factor_of(const Tensor* node) { return is(node, Op::Scale) ? node->real(0) : NAN; }

bool clamps(const Tensor* node, float lowest, float highest) {
  return is(node, Op::Clamp) && node->real(0) == lowest && node->real(1) == highest;
}

/// A fused gate and up that were loaded onto the ranks are two stacks there.
bool can_take_rows(const ExpertLayer& layer) {
  return std::ranges::all_of(
      std::array{&layer.gate, &layer.up, &layer.down}, [](const Projection* part) {
        const Packed* packed =
            part->weights == nullptr ? nullptr : weight_store().state_of(*part->weights).packed;
        return packed == nullptr || !packed->has_halves() || part->rows != part->weights->ne[1];
      });
}

/// Reads a layer backwards from its result. Each step takes the nodes that it recognises, and
/// returns their input, or null if they are something else.
class Matcher {
 public:
  std::optional<Step> match_layer(const Tensor& result, Weighting weighting) {
    const Tensor* last = &result;
    if (weighting != Weighting::None) last = sum(last);
    if (last != nullptr && weighting == Weighting::Output) last = routing_weights(last);
    Tensor* node = last != nullptr ? projection(last, layer_.down) : nullptr;
    if (node != nullptr) node = activation(node);
    if (node != nullptr && weighting == Weighting::Input) node = weighted_input(node);
    if (node == nullptr || node->ne[1] != 1 || !can_take_rows(layer_)) return std::nullopt;
    layer_.x = node;
    return with_taken(step_of_layer(layer_, result));
  }

  /// An older llama.cpp computes the routing weights between the experts and their sum.
  std::optional<Step> match_sum(const Tensor& result) {
    const Tensor* slots = sum(&result);
    if (slots != nullptr) slots = routing_weights(slots);
    if (!is(slots, Op::MulMatId) && !is(slots, Op::AddId)) return std::nullopt;
    return with_taken(step_of_sum(*slots, *layer_.routing_weights, result));
  }

 private:
  Step with_taken(Step step) {
    std::erase(taken_, step.results[0]);
    step.skipped = std::move(taken_);
    return step;
  }

  /// Returns the node's first source.
  Tensor* take(const Tensor* node) {
    taken_.push_back(node);
    return node->src[0];
  }

  bool uses_the_ids(Tensor* ids) {
    if (layer_.ids == nullptr) layer_.ids = ids;
    return layer_.ids == ids;
  }

  /// ((slot 0 + slot 1) + slot 2) ..., or a copy of the only slot.
  Tensor* sum(const Tensor* node) {
    if (!is(node, Op::Add) && !is(node, Op::Cont)) return nullptr;
    const Tensor* result = node;
    Tensor* slots = node->src[is(node, Op::Add) ? 1 : 0]->view_src;
    if (slots == nullptr || !is_floats(result, slots->ne[0], slots->ne[2], 1)) return nullptr;
    const auto takes_slot = [&](const Tensor* view, int64_t slot) {
      return is(view, Op::View) && take(view) == slots && view->ne == result->ne &&
             view->nb[1] == slots->nb[2] && view->view_offs == slot * slots->nb[1];
    };
    if (is(node, Op::Cont)) node = take(node);
    for (int64_t slot = slots->ne[1] - 1; slot > 0; --slot) {
      if (!is(node, Op::Add) || !takes_slot(node->src[1], slot)) return nullptr;
      node = take(node);
    }
    return takes_slot(node, 0) ? slots : nullptr;
  }

  Tensor* routing_weights(const Tensor* node) {
    if (!scales_slots(node)) return nullptr;
    layer_.routing_weights = node->src[1];
    return take(node);
  }

  /// Llama 4 repeats each token for its experts, and weights the copies.
  Tensor* weighted_input(Tensor* node) {
    if (node->ne[1] != layer_.ids->ne[0]) return nullptr;
    Tensor* copies = routing_weights(node);
    if (copies == nullptr || !is(copies, Op::Repeat)) return nullptr;
    layer_.weights_input = true;
    return is_floats(copies->src[0], node->ne[0], 1, node->ne[2]) ? take(copies) : nullptr;
  }

  /// bias + rescale * scale * (weights @ (x / rescale)), where all but the product are optional.
  Tensor* projection(const Tensor* node, Projection& found) {
    if (is(node, Op::AddId)) {
      if (!uses_the_ids(node->src[2])) return nullptr;
      found.bias = node->src[1];
      node = take(node);
    }
    Tensor* rescale = nullptr;
    if (scales_slots(node) && is(node->src[1], Op::Exp)) {
      rescale = node->src[1];
      node = take(node);
    }
    if (scales_slots(node)) {
      found.scale = expert_scales(node->src[1]);
      if (found.scale == nullptr) return nullptr;
      node = take(node);
    }
    if (!is(node, Op::MulMatId) || !is_reachable_product(*node) || !uses_the_ids(node->src[2])) {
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
  Tensor* expert_scales(Tensor* node) {
    if (!is(node, Op::GetRows) || !uses_the_ids(node->src[1])) return nullptr;
    Tensor* copies = take(node);
    return is(copies, Op::Repeat) ? take(copies) : nullptr;
  }

  /// Some models divide a product's input by a function of itself and multiply the result back, to
  /// keep a GPU's float16 from overflowing. That cancels, and our activations cannot overflow.
  Tensor* rescaled_input(Tensor* node, Tensor* rescale) {
    if (!is(node, Op::Div) || node->src[1] != rescale) return nullptr;
    Tensor* input = take(node);
    while (rescale != input) {
      if (is(rescale, Op::Other) || rescale->src[1] != nullptr) return nullptr;
      rescale = take(rescale);
    }
    return input;
  }

  Tensor* activation(Tensor* node) {
    if (op_of(*node) >= Op::Swiglu) return gated_activation(node);
    if (is(node, Op::Mul)) {
      if (node->src[1]->ne != node->ne) return nullptr;
      // Before GLU was an op, in either order.
      if (is(node->src[0], Op::Silu)) return gate_and_up(take(take(node)), node->src[1]);
      if (is(node->src[1], Op::Silu)) return gate_and_up(take(node->src[1]), take(node));
      return is(node->src[0], Op::Clamp) ? capped_silu(node) : situ(node);
    }
    if (is(node, Op::Sqr) && is(node->src[0], Op::Relu)) {
      layer_.activation = MOEMESH_ACTIVATION_RELU2;
      node = take(node);
    } else if (is(node, Op::Gelu)) {
      layer_.activation = MOEMESH_ACTIVATION_GELU_TANH;
    } else if (!is(node, Op::Silu)) {
      return nullptr;
    }
    return projection(take(node), layer_.up);
  }

  Tensor* gated_activation(Tensor* node) {
    switch (op_of(*node)) {
      case Op::Swiglu:
        break;
      case Op::Geglu:
        layer_.activation = MOEMESH_ACTIVATION_GELU_TANH;
        break;
      case Op::SwigluOai:
        layer_.alpha = node->real(2);
        layer_.up_offset = 1;
        [[fallthrough]];
      case Op::SwigluClamp:
        layer_.clamp = node->real(3);
        break;
      default:
        return nullptr;
    }
    return gate_and_up(take(node), node->src[1]);
  }

  /// min(silu(gate), limit) * clamp(up, -limit, limit)
  Tensor* capped_silu(Tensor* node) {
    Tensor* capped = take(node);
    const float limit = capped->real(1);
    if (!(limit > 0) || !clamps(capped, -INFINITY, limit) || !clamps(node->src[1], -limit, limit) ||
        !is(capped->src[0], Op::Silu)) {
      return nullptr;
    }
    layer_.activation = MOEMESH_ACTIVATION_CAPPED_SILU;
    layer_.clamp = limit;
    return gate_and_up(take(take(capped)), take(node->src[1]));
  }

  /// soft_limit(gate) * sigmoid(gate) * up, where up may have a soft limit too.
  Tensor* situ(Tensor* node) {
    Tensor* product = take(node);
    if (!is(product, Op::Mul) || !is(product->src[1], Op::Sigmoid)) {
      return nullptr;
    }
    Tensor* gate = soft_limit(take(product), layer_.alpha);
    Tensor* up = node->src[1];
    if (is(up, Op::Scale)) up = soft_limit(up, layer_.clamp);
    if (up == nullptr || gate != take(product->src[1])) return nullptr;
    layer_.activation = MOEMESH_ACTIVATION_SITU;
    return gate_and_up(gate, up);
  }

  /// limit * tanh(x / limit)
  Tensor* soft_limit(Tensor* node, double& limit) {
    const float outer = factor_of(node);
    if (!(outer > 0) || !is(node->src[0], Op::Tanh)) return nullptr;
    limit = outer;
    Tensor* inner = take(take(node));
    return factor_of(inner) == 1 / outer ? take(inner) : nullptr;
  }

  Tensor* gate_and_up(Tensor* gate, Tensor* up) {
    if (is(gate, Op::View)) return halves(gate, up);
    Tensor* x = projection(gate, layer_.gate);
    return x != nullptr && projection(up, layer_.up) == x ? x : nullptr;
  }

  /// Gate and up as the two halves of one product.
  Tensor* halves(Tensor* gate, Tensor* up) {
    Tensor* both = gate->src[0];
    const int64_t rows = both->ne[0] / 2;
    const auto takes_half = [&](Tensor* view, int64_t half) {
      return is(view, Op::View) && take(view) == both &&
             is_floats(view, rows, both->ne[1], both->ne[2]) && view->nb[1] == both->nb[1] &&
             view->nb[2] == both->nb[2] && view->view_offs == half * rows * sizeof(float);
    };
    if (both->ne[0] % (2 * Weights::kRowsPerPanel) != 0) return nullptr;
    if (!takes_half(gate, 0) || !takes_half(up, 1)) return nullptr;
    Tensor* x = projection(both, layer_.gate);
    layer_.gate.rows = rows;
    layer_.up = layer_.gate;
    layer_.up.first_row = rows;
    return x;
  }

  ExpertLayer layer_;
  std::vector<const Tensor*> taken_;
};

}  // namespace

template <Weighting How>
std::optional<Step> fuse_experts(const Tensor& node, const Uses& /*uses*/) {
  return Matcher().match_layer(node, How);
}

template std::optional<Step> fuse_experts<Weighting::Output>(const Tensor&, const Uses&);
template std::optional<Step> fuse_experts<Weighting::Input>(const Tensor&, const Uses&);
template std::optional<Step> fuse_experts<Weighting::None>(const Tensor&, const Uses&);

std::optional<Step> fuse_slot_sum(const Tensor& node, const Uses& /*uses*/) {
  return Matcher().match_sum(node);
}

}  // namespace moemesh::llama
