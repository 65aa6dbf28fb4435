#include "steps.h"

#include <algorithm>

#include "node_checks.h"
#include "steps/matchers.h"

namespace moemesh::llama {
namespace {

bool contains(const std::vector<const Tensor*>& nodes, const Tensor* node) {
  return std::ranges::find(nodes, node) != nodes.end();
}

/// Walks a graph backwards, so that the longest match comes first.
class StepFinder {
 public:
  StepFinder(const Nodes& nodes, const ggml::Compute& compute)
      : nodes_(nodes), compute_(compute), is_taken_(nodes.all.size()) {}

  std::vector<Step> find() {
    std::vector<Step> steps;
    for (int place = static_cast<int>(nodes_.all.size()) - 1; place >= 0; --place) {
      if (is_taken_[place] || is_idle(*nodes_.all[place])) continue;
      std::optional<Step> step = match(place);
      if (!step) continue;
      for (const int taken : step->places) is_taken_[taken] = true;
      steps.push_back(*std::move(step));
    }
    std::ranges::reverse(steps);
    return steps;
  }

 private:
  std::optional<Step> match(int place) {
    const Tensor& node = *nodes_.all[place];
    if (op_of(node) == Op::Other) {
      explain_if_doubted(node);
      return std::nullopt;
    }
    for (const Fusion fusion :
         std::span(kFusions).first(nodes_.uses != nullptr ? kFusions.size() : 0)) {
      if (std::optional<Step> step = fusion(node, *nodes_.uses); step && fits(*step, place))
        return step;
    }
    std::optional<Step> step = step_for(node);
    return step && fits(*step, place) ? step : std::nullopt;
  }

  bool fits(Step& step, int place) const {
    std::erase_if(step.skipped, [](const Tensor* node) { return is_view(op_of(*node)); });
    const auto is_own = [&](const Tensor* node) {
      return contains(step.results, node) || contains(step.skipped, node);
    };
    for (const Tensor* node : step.skipped) {
      const auto is_inside = [&](const Uses::Use& use) { return is_own(use.reader); };
      if (!std::ranges::all_of(nodes_.uses->of(*node), is_inside)) return false;
    }
    std::vector<const Tensor*> between;
    for (; step.places.size() < step.results.size() + step.skipped.size(); --place) {
      if (place < 0) return false;
      const Tensor* node = nodes_.all[place];
      if (is_own(node)) {
        if (is_taken_[place] || is_skipped(*node)) return false;
        step.places.push_back(place);
      } else if (has_work(*node)) {
        if (!step.may_have_gaps || !nodes_.allows_gaps) return false;
        between.push_back(node);
      }
    }
    return std::ranges::none_of(
               between, [&](const Tensor* node) { return must_stay_between(*node, step); }) &&
           std::ranges::all_of(step.places,
                               [&](int own) { return passes_check(*nodes_.all[own], compute_); });
  }

  /// Whether the node reads what the step writes, or writes what it reads.
  [[nodiscard]] bool must_stay_between(const Tensor& node, const Step& step) const {
    bool meets = false;
    for (const Tensor* source : node.src) {
      for (const Tensor* result : step.results)
        meets |= source != nullptr && &source->root() == &result->root();
    }
    for_each_source(step, nodes_.all,
                    [&](const Tensor& source) { meets |= &source.root() == node.view_src; });
    return meets;
  }

  const Nodes& nodes_;
  const ggml::Compute& compute_;
  std::vector<bool> is_taken_;
};

}  // namespace

Uses::Uses(std::span<Tensor* const> nodes) {
  const auto add = [&](const Tensor* reader, const Tensor* source) {
    if (source != nullptr && source->root().op != 0) uses_.push_back({reader, source});
  };
  for (const Tensor* node : nodes) {
    if ((node->flags & ggml::kOutputFlag) != 0) add(nullptr, node);
    if (is_idle(*node)) continue;
    for (const Tensor* source : node->src) {
      // An empty view reads nothing.
      if (source != nullptr && (source->count() > 0 || source->root().count() == 0))
        add(node, source);
    }
  }
  std::ranges::sort(uses_, std::less(), [](const Use& use) { return &use.source->root(); });
  for (const Use& use : uses_) roots_.push_back(&use.source->root());
}

std::span<const Uses::Use> Uses::of(const Tensor& node) const {
  const auto [first, end] = std::equal_range(roots_.begin(), roots_.end(), &node, std::less());
  return std::span(uses_).subspan(first - roots_.begin(), end - first);
}

std::vector<Step> find_steps(const Nodes& nodes, const ggml::Compute& compute) {
  return StepFinder(nodes, compute).find();
}

}  // namespace moemesh::llama
