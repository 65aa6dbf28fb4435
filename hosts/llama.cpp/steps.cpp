#include "steps.h"

#include <algorithm>

#include "fusion.h"
#include "node_checks.h"

namespace moemesh::llama {
namespace {

int uses_among(std::span<const Tensor* const> users, const Tensor* node) {
  int uses = 0;
  for (const Tensor* user : users) uses += static_cast<int>(std::ranges::count(user->src, node));
  return uses;
}

std::optional<Step> match(const Nodes& nodes, int last_node) {
  Tensor* node = nodes.all[last_node];
  if (is_idle(*node)) return std::nullopt;
  if (nodes.uses != nullptr) {
    if (auto step = match_experts(nodes, last_node)) return step;
  }
  if (is_reachable_product(*node)) return Step{last_node, last_node, node, Product{}};
  explain_if_doubted(*node);
  return std::nullopt;
}

}  // namespace

std::vector<Tensor*> Step::weights() const {
  if (std::holds_alternative<Product>(work)) return {result->src[0]};
  std::vector<Tensor*> stacks;
  if (const auto* layer = std::get_if<ExpertLayer>(&work)) {
    if (layer->gate.weights != nullptr && layer->gate.weights != layer->up.weights) {
      stacks.push_back(layer->gate.weights);
    }
    stacks.insert(stacks.end(), {layer->up.weights, layer->down.weights});
  }
  return stacks;
}

const Tensor* Step::ids() const {
  if (const auto* layer = std::get_if<ExpertLayer>(&work)) return layer->ids;
  return std::holds_alternative<Product>(work) ? result->src[2] : nullptr;
}

Uses count_uses(std::span<Tensor* const> nodes) {
  Uses uses(nodes.size() * 2);
  for (const Tensor* node : nodes) {
    for (const Tensor* source : node->src) {
      if (source != nullptr && source->op != 0) ++uses[source];
    }
  }
  return uses;
}

std::optional<Step> Nodes::step_of(std::span<const Tensor* const> taken, int last_node,
                                   const Step::Work& work) const {
  size_t missing = taken.size();
  for (int index = last_node; index >= 0; --index) {
    const Tensor* node = all[index];
    if (std::ranges::find(taken, node) == taken.end()) {
      if (is_idle(*node)) continue;
      return std::nullopt;
    }
    if (index != last_node) {
      const auto counted = uses->find(node);
      const bool is_read_elsewhere = (node->flags & ggml::kOutputFlag) != 0 ||
                                     counted == uses->end() ||
                                     counted->second != uses_among(taken, node);
      if (is_read_elsewhere) return std::nullopt;
    }
    if (is_skipped(*node)) return std::nullopt;
    if (--missing == 0) return Step{index, last_node, all[last_node], work};
  }
  return std::nullopt;
}

std::vector<Step> find_steps(const Nodes& nodes, const ggml::Compute& compute) {
  std::vector<Step> steps;
  // Backwards, so that the longest match comes first.
  for (int index = static_cast<int>(nodes.all.size()) - 1; index >= 0;) {
    const std::optional<Step> step = match(nodes, index);
    if (!step) {
      --index;
    } else if (std::ranges::all_of(
                   nodes.all.subspan(step->first_node, index + 1 - step->first_node),
                   [&](const Tensor* node) {
                     return is_idle(*node) || passes_check(*node, compute);
                   })) {
      steps.push_back(*step);
      index = step->first_node - 1;
    }
    // Otherwise that kind no longer matches, and the node is tried again.
  }
  std::ranges::reverse(steps);
  return steps;
}

}  // namespace moemesh::llama
