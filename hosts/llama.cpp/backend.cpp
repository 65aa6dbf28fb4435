#include "backend.h"

#include <algorithm>
#include <limits>

#include "weight_store.h"

namespace moemesh::llama {

void note_accesses(const Tensor& node) {
  if (is_idle(node)) return;
  if (node.view_src != nullptr) weight_store().note(node, Access::Write);
  for (const Tensor* source : node.src) {
    if (source != nullptr) weight_store().note(*source, Access::Read);
  }
}

void Backend::note_schedule(Scheduled scheduled) {
  plans_.clear();
  scheduled_ = std::move(scheduled);
  report_.start_graph();
}

void Backend::note_callback(bool has_callback) {
  if (std::exchange(has_callback_, has_callback) != has_callback) plans_.clear();
}

void Backend::note_reference_mode(bool is_on) {
  plans_.clear();
  is_reference_ = is_on;
}

std::vector<Step> Backend::choose_steps(std::span<Tensor* const> nodes) {
  if (is_reference_ || has_given_up_) return {};
  const std::span<Tensor* const> whole = scheduled_.nodes;
  const bool is_scheduled =
      std::less_equal()(whole.data(), nodes.data()) &&
      std::less_equal()(std::to_address(nodes.end()), std::to_address(whole.end()));
  return find_steps({nodes, is_scheduled && !has_callback_ ? &scheduled_.uses : nullptr},
                    original_);
}

void Backend::settle_weights(std::span<const Step> steps) {
  constexpr int64_t kMostScratchBytes = 160 << 20;
  std::vector<Tensor*> unsettled;
  for (const Step& step : steps) {
    for (Tensor* weights : step.weights()) {
      if (!weight_store().is_settled(*weights)) unsettled.push_back(weights);
    }
  }
  // The first turn also shows that turns work, and how many threads they have.
  if (steps.empty() || (unsettled.empty() && has_had_turn_)) return;
  const int64_t bytes = scheduled_.compute_bytes;
  const PackingSite site{workshop_.team.context(), bytes + std::min(bytes, kMostScratchBytes),
                         scheduled_.is_beside_gpu};
  MixedGraph graph(workshop_.team, 0, 1);
  graph.add_turn([&] {
    for (Tensor* weights : unsettled) weight_store().settle(*weights, site);
  });
  graph.run(original_);
  has_had_turn_ = true;
}

void Backend::install_plan(std::span<Tensor* const> nodes, std::vector<Step> steps) {
  // Without a scheduler, nothing else says that a graph is gone.
  constexpr size_t kMostPlans = 4096;
  std::vector<const Tensor*> left(nodes.begin(), nodes.end());
  for (const Step& step : steps) {
    std::fill(left.begin() + step.first_node, left.begin() + step.last_node + 1, nullptr);
  }
  std::erase_if(left, [](const Tensor* node) { return node == nullptr || is_idle(*node); });
  for (const Tensor* node : left) note_accesses(*node);
  settle_weights(steps);

  const auto use = weight_store().use();
  if (plans_.size() == kMostPlans) plans_.clear();
  const auto earlier = plans_.extract({nodes.data(), nodes.size()});
  const bool is_first_plan = earlier.empty() || !earlier.mapped().is_for(nodes);
  plans_.try_emplace({nodes.data(), nodes.size()}, nodes, steps, workshop_);
  if (is_first_plan && !is_reference_) report_.count(steps, left, has_callback_);
}

void Backend::make_plan(std::span<Tensor* const> nodes) {
  const bool is_planned = succeeds("llama.cpp goes on without moemesh", [&] {
    try {
      install_plan(nodes, choose_steps(nodes));
    } catch (const std::bad_alloc&) {
      weight_store().make_room(std::numeric_limits<int64_t>::max());
      install_plan(nodes, choose_steps(nodes));
    }
  });
  if (is_planned) return;
  has_given_up_ = true;
  install_plan(nodes, {});
}

int Backend::compute(ggml::Graph* graph) noexcept {
  int status = ggml::kFailed;
  succeeds("cannot compute", [&] {
    const std::span<Tensor* const> nodes = ggml::nodes_of(graph);
    weight_store().watch_memory();
    for (;; make_plan(nodes)) {
      const auto use = weight_store().use();
      const auto found = plans_.find({nodes.data(), nodes.size()});
      if (found == plans_.end() || found->second.have_weights_moved() ||
          !found->second.is_for(nodes))
        continue;
      status = found->second.run(graph, original_);
      break;
    }
    if (std::find(nodes.rbegin(), nodes.rend(), scheduled_.last_own_node) != nodes.rend()) {
      report_.end_graph(scheduled_.is_beside_gpu);
    }
  });
  return status;
}

}  // namespace moemesh::llama
