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

const Uses* Backend::uses_for(std::span<Tensor* const> nodes) const {
  const std::span<Tensor* const> whole = scheduled_.nodes;
  const bool is_scheduled =
      std::less_equal()(whole.data(), nodes.data()) &&
      std::less_equal()(std::to_address(nodes.end()), std::to_address(whole.end()));
  return is_scheduled && !has_callback_ ? &scheduled_.uses : nullptr;
}

void Backend::settle_weights(std::span<const Step> steps) {
  constexpr int64_t kMostScratchBytes = 160 << 20;
  std::vector<Tensor*> unsettled;
  for (const Step& step : steps) {
    for (Tensor* weights : step.weights) {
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

bool Backend::install_plan(const Nodes& nodes) {
  // Without a scheduler, nothing else says that a graph is gone.
  constexpr size_t kMostPlans = 4096;
  std::vector<Step> steps;
  if (!is_reference_ && !has_given_up_) steps = find_steps(nodes, original_);
  std::vector<const Tensor*> left;
  for (const int place : places_left(nodes.all, steps))
    note_accesses(*left.emplace_back(nodes.all[place]));
  for (const Step& step : steps) {
    for (const int place : step.places) {
      if (!is_product(*nodes.all[place])) note_accesses(*nodes.all[place]);
    }
  }
  settle_weights(steps);

  const auto use = weight_store().use();
  std::vector<Run> runs = cut_runs(nodes, steps);
  if (loses_a_source(nodes, runs)) return false;
  const std::pair<const void*, size_t> key(nodes.all.data(), nodes.all.size());
  if (plans_.size() == kMostPlans) plans_.clear();
  const auto earlier = plans_.extract(key);
  const bool is_first_plan = earlier.empty() || !earlier.mapped().is_for(nodes.all);
  const GraphPlan& plan =
      plans_.try_emplace(key, nodes.all, std::move(steps), std::move(runs), workshop_)
          .first->second;
  if (is_first_plan && !is_reference_) report_.count(plan.steps(), left, has_callback_);
  return true;
}

void Backend::make_plan(std::span<Tensor* const> nodes) {
  const auto install = [&] {
    if (!install_plan({nodes, uses_for(nodes)}))
      install_plan({nodes, uses_for(nodes), /*allows_gaps=*/false});
  };
  const bool is_planned = succeeds("llama.cpp goes on without moemesh", [&] {
    try {
      install();
    } catch (const std::bad_alloc&) {
      weight_store().make_room(std::numeric_limits<int64_t>::max());
      install();
    }
  });
  if (is_planned) return;
  has_given_up_ = true;
  install();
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
