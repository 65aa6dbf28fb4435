#include "backend.h"

#include <algorithm>
#include <limits>
#include <set>

#include "buffers.h"
#include "caches.h"
#include "ranks.h"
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

bool Backend::is_scheduled(std::span<Tensor* const> nodes) const {
  const std::span<Tensor* const> whole = scheduled_.nodes;
  return std::less_equal()(whole.data(), nodes.data()) &&
         std::less_equal()(std::to_address(nodes.end()), std::to_address(whole.end()));
}

const Uses* Backend::uses_for(std::span<Tensor* const> nodes) const {
  return is_scheduled(nodes) && !has_callback_ ? &scheduled_.uses : nullptr;
}

void Backend::in_turn(std::function<void()> work) {
  MixedGraph graph(workshop_.team, 0, 1);
  graph.add_turn(std::move(work));
  graph.run(original_);
}

void Backend::hold_arrays(std::span<Tensor* const> nodes, std::span<const Step> steps) const {
  std::set<const Tensor*> ours;
  for (const Step& step : steps) {
    for (const int place : step.places) ours.insert(nodes[place]);
    for_each_source(step, nodes, [&](const Tensor& source) {
      if (std::ranges::count(step.weights, &source) == 0) weight_store().hold_array(source.root());
    });
  }
  // ggml can borrow a state for a shift, but not for every token.
  const std::span<Tensor* const> whole = is_scheduled(nodes) ? scheduled_.nodes : nodes;
  const bool is_of_tokens = std::ranges::any_of(whole, [](const Tensor* node) {
    return is_product(*node) && is_model_weight(*node->src[0]);
  });
  for (const Tensor* node : whole) {
    if (!has_work(*node) || (!is_of_tokens && !ours.contains(node))) continue;
    for_each_state(*node, [&](const Tensor& state) {
      if (state.data != nullptr && is_reachable(state)) hold_state(state, ours.contains(node));
    });
  }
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
  in_turn([&] {
    for (Tensor* weights : unsettled) weight_store().settle(*weights, site);
  });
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
  if (has_slices()) take_ranks();
  settle_weights(steps);
  if (has_slices()) hold_arrays(nodes.all, steps);

  const auto use = weight_store().use();
  std::vector<Run> runs = cut_runs(nodes, steps);
  if (loses_a_source(nodes, runs)) return false;
  const std::pair<const void*, size_t> key(nodes.all.data(), nodes.all.size());
  if (plans_.size() == kMostPlans) plans_.clear();
  const auto earlier = plans_.extract(key);
  const bool is_first_plan = earlier.empty() || !earlier.mapped().is_for(nodes.all);
  const auto make = [&] {
    plans_.try_emplace(key, nodes.all, std::move(steps), std::move(runs), workshop_);
  };
  // Slices pack their weights as they first need them.
  has_slices() && !steps.empty() ? in_turn(make) : make();
  const GraphPlan& plan = plans_.at(key);
  if (is_first_plan && !is_reference_)
    report_.count(plan.steps(), plan.sharing(), left, has_callback_);
  return true;
}

void Backend::make_plan(std::span<Tensor* const> nodes) {
  const auto install = [&] {
    if (!install_plan({nodes, uses_for(nodes)}))
      install_plan({nodes, uses_for(nodes), /*allows_gaps=*/false});
  };
  const bool is_planned = succeeds(
      has_ranks() ? "the ranks cannot take this batch" : "llama.cpp goes on without moemesh", [&] {
        try {
          install();
        } catch (const std::bad_alloc&) {
          weight_store().make_room(std::numeric_limits<int64_t>::max());
          install();
        }
      });
  if (is_planned) return;
  if (has_ranks() && !has_computed_) end_job();
  if (has_ranks()) throw std::runtime_error("only a smaller one could succeed");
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
      has_computed_ = true;
      break;
    }
    if (std::find(nodes.rbegin(), nodes.rend(), scheduled_.last_own_node) != nodes.rend()) {
      report_.end_graph(scheduled_.is_beside_gpu);
    }
  });
  return status;
}

}  // namespace moemesh::llama
