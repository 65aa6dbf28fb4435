#include "graph_plan.h"

#include <algorithm>

#include "caches.h"
#include "ranks.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

bool is_unchanged(const std::pair<const Tensor*, Tensor>& known) {
  return std::memcmp(known.first, &known.second, offsetof(Tensor, name)) == 0;
}

/// Whether ggml may need a state back from the slices, as for a shift of the context.
bool borrows(const Tensor* node) {
  bool may_be_away = false;
  if (has_slices())
    for_each_state(*node, [&](const Tensor& state) { may_be_away |= may_move(state); });
  return may_be_away;
}

void translate(const Run& run, Calls& calls) {
  for (const Step& step : run.steps) {
    if (step.results[0]->count() > 0) step.translate(calls);
  }
}

/// ggml's later nodes must not meet whatever the memory held.
void clear_results(const Run& run) {
  for (const Step& step : run.steps) {
    for (const Tensor* result : step.results) {
      if (result->view_src == nullptr && result->count() > 0)
        std::memset(result->data, 0, ggml::nbytes(result));
    }
  }
}

}  // namespace

std::shared_ptr<moemesh_program> Programs::find_or_record(const Calls& described, const Run& run,
                                                          moemesh_context* context) {
  constexpr size_t kMostPrograms = 512;
  constexpr size_t kMostKeyWords = 2 << 20;
  if (const auto found = by_key_.find(described.key()); found != by_key_.end())
    return found->second;
  Calls calls = Calls::recorded(context, run.temporaries);
  translate(run, calls);
  const std::shared_ptr<moemesh_program> program = calls.finish();
  // Every length of a prompt makes new ones, and those in use are soon recorded again.
  if ((key_words_ += described.key().size()) > kMostKeyWords || by_key_.size() == kMostPrograms) {
    by_key_.clear();
    key_words_ = described.key().size();
  }
  return by_key_[described.key()] = program;
}

GraphPlan::GraphPlan(std::span<Tensor* const> nodes, std::vector<Step>&& steps,
                     std::vector<Run> runs, Workshop& workshop)
    : workshop_(workshop),
      weights_version_(weight_store().version()),
      steps_(std::move(steps)),
      runs_(std::move(runs)),
      graph_(workshop.team, nodes.size() + 1,
             runs_.size() + 2 * std::ranges::count_if(nodes, borrows)) {
  nodes_.reserve(nodes.size());
  for (const Tensor* node : nodes) nodes_.emplace_back(node, *node);
  std::vector<const Tensor*> inside(nodes.begin(), nodes.end());
  std::ranges::sort(inside);
  for (const Step& step : steps_) {
    for_each_source(step, nodes, [&](const Tensor& source) {
      if (!std::ranges::binary_search(inside, &source)) leaves_.emplace_back(&source, source);
    });
  }
  auto run = runs_.begin();
  for (const int place : places_left(nodes, steps_)) {
    for (; run != runs_.end() && run->steps[0].places[0] < place; ++run) add_turn(*run);
    add_node(nodes[place]);
  }
  for (; run != runs_.end(); ++run) add_turn(*run);
}

void GraphPlan::add_node(Tensor* node) {
  if (!borrows(node)) return graph_.add_node(node);
  graph_.add_turn([node] { for_each_state(*node, borrow_state); });
  graph_.add_node(node);
  graph_.add_turn([node] {
    for_each_state(*node,
                   [&](const Tensor& state) { return_state(state, &state == node->view_src); });
  });
}

void GraphPlan::add_turn(const Run& run) {
  moemesh_context* context = workshop_.team.context();
  std::function<void()> work = [&run, context] {
    Calls calls = Calls::at_once(context);
    translate(run, calls);
  };
  if (!run.is_eager) {
    Calls& calls = calls_.emplace_back(Calls::described(run.temporaries));
    translate(run, calls);
    const std::vector<moemesh_argument>& arguments = calls.arguments();
    const auto program = workshop_.programs.find_or_record(calls, run, context);
    check(moemesh_program_share(context, program.get(), arguments.data(), std::ssize(arguments),
                                &sharing_.emplace_back()));
    work = [&arguments, context, program] {
      check(moemesh_program_run(context, program.get(), arguments.data(), std::ssize(arguments)));
    };
  }
  graph_.add_turn(
      [this, &run, stacks = stacks_in_place(run.steps[0]), work = std::move(work)] {
        if (!stacks.empty()) workshop_.read_ahead.request(*run.steps[0].ids, stacks);
        work();
      },
      [&run] { clear_results(run); });
}

bool GraphPlan::have_weights_moved() const { return weights_version_ != weight_store().version(); }

bool GraphPlan::is_for(std::span<Tensor* const> nodes) const {
  // The leaves are known to exist only once the nodes are the same.
  return std::ranges::equal(nodes, nodes_,
                            [](const Tensor* node, const auto& known) {
                              return node == known.first && is_unchanged(known);
                            }) &&
         std::ranges::all_of(leaves_, is_unchanged);
}

int GraphPlan::run(ggml::Graph* graph, const ggml::Compute& compute) {
  return !graph_.has_turns() ? compute(graph) : graph_.run(compute);
}

}  // namespace moemesh::llama
