#include "graph_plan.h"

#include <algorithm>

#include "settings.h"
#include "translation.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

std::vector<const Tensor*> stacks_in_place(const Step& step) {
  std::vector<const Tensor*> stacks;
  if (step.ids() == nullptr) return stacks;
  for (const Tensor* stack : step.weights()) {
    if (weight_store().state_of(*stack).packed == nullptr) stacks.push_back(stack);
  }
  return stacks;
}

bool is_unchanged(const std::pair<const Tensor*, Tensor>& known) {
  return std::memcmp(known.first, &known.second, offsetof(Tensor, name)) == 0;
}

}  // namespace

std::shared_ptr<moemesh_program> Programs::find_or_record(const Calls& described,
                                                          std::span<const Step> steps,
                                                          moemesh_context* context) {
  constexpr size_t kMostPrograms = 512;
  if (const auto found = by_key_.find(described.key()); found != by_key_.end())
    return found->second;
  Calls calls = Calls::recorded(context);
  for (const Step& step : steps) translate(step, calls);
  const std::shared_ptr<moemesh_program> program = calls.finish();
  check(moemesh_program_prepare(context, program.get(), described.arguments().data(),
                                std::ssize(described.arguments())));
  // Every length of a prompt makes new ones, and those in use are soon recorded again.
  if (by_key_.size() == kMostPrograms) by_key_.clear();
  return by_key_[described.key()] = program;
}

GraphPlan::GraphPlan(std::span<Tensor* const> nodes, std::vector<Step> steps, Workshop& workshop)
    : workshop_(workshop),
      weights_version_(weight_store().version()),
      steps_(std::move(steps)),
      graph_(workshop.team, nodes.size() + 1, steps_.size()) {
  nodes_.reserve(nodes.size());
  for (const Tensor* node : nodes) nodes_.emplace_back(node, *node);
  size_t next_step = 0;
  for (int index = 0; index < std::ssize(nodes); ++index) {
    if (next_step == steps_.size() || index < steps_[next_step].first_node) {
      if (!is_idle(*nodes[index])) graph_.add_node(nodes[index]);
      continue;
    }
    const auto run = std::span(steps_).subspan(next_step, length_of_run(nodes, next_step));
    add_run(run);
    next_step += run.size();
    for (const Tensor* node : nodes.subspan(index, run.back().last_node + 1 - index)) {
      for (const Tensor* source : node->src) {
        if (source != nullptr) sources_.emplace_back(source, *source);
      }
    }
    index = run.back().last_node;
  }
}

/// A run ends with a layer's experts, so that the layers' runs are alike.
size_t GraphPlan::length_of_run(std::span<Tensor* const> nodes, size_t first_step) const {
  size_t end = first_step + 1;
  for (; end < steps_.size(); ++end) {
    const Step& last = steps_[end - 1];
    const auto between =
        nodes.subspan(last.last_node + 1, steps_[end].first_node - last.last_node - 1);
    const bool follows = std::ranges::all_of(between, [](Tensor* node) { return is_idle(*node); });
    // Reading ahead needs the ids before the run starts.
    if (!follows || last.ids() != nullptr || !stacks_in_place(steps_[end]).empty()) break;
  }
  return end - first_step;
}

void GraphPlan::add_run(std::span<const Step> steps) {
  Run& run = runs_.emplace_back(Run{steps});
  run.stacks_in_place = stacks_in_place(steps.front());
  for (const Step& step : steps) translate(step, run.calls);
  // A trace names each call.
  if (!is_tracing() && !run.calls.has_spread_weights()) {
    run.program = workshop_.programs.find_or_record(run.calls, steps, workshop_.team.context());
  }
  // ggml's later nodes must not meet whatever the memory held.
  const auto give_up = [steps] {
    for (const Step& step : steps) std::memset(step.result->data, 0, ggml::nbytes(step.result));
  };
  graph_.add_turn([this, &run] { execute(run); }, give_up);
}

void GraphPlan::execute(const Run& run) {
  moemesh_context* context = workshop_.team.context();
  if (!run.stacks_in_place.empty()) {
    workshop_.read_ahead.request(*run.steps.front().ids(), run.stacks_in_place);
  }
  if (run.program) {
    const std::vector<moemesh_argument>& arguments = run.calls.arguments();
    return check(
        moemesh_program_run(context, run.program.get(), arguments.data(), std::ssize(arguments)));
  }
  Calls calls = Calls::at_once(context);
  for (const Step& step : run.steps) translate(step, calls);
}

bool GraphPlan::have_weights_moved() const { return weights_version_ != weight_store().version(); }

bool GraphPlan::is_for(std::span<Tensor* const> nodes) const {
  // The sources are known to exist only once the nodes are the same.
  return std::ranges::equal(nodes, nodes_,
                            [](const Tensor* node, const auto& known) {
                              return node == known.first && is_unchanged(known);
                            }) &&
         std::ranges::all_of(sources_, is_unchanged);
}

int GraphPlan::run(ggml::Graph* graph, const ggml::Compute& compute) {
  return steps_.empty() ? compute(graph) : graph_.run(compute);
}

}  // namespace moemesh::llama
