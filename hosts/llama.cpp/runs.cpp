#include "runs.h"

#include <algorithm>

#include "ranks.h"
#include "settings.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

bool overlap(const Tensor& one, const Tensor& other) {
  const auto begin = [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); };
  return begin(one) < begin(other) + ggml::nbytes(&other) &&
         begin(other) < begin(one) + ggml::nbytes(&one);
}

/// The results of a run so far, each with the reads that are still to come.
class Pending {
 public:
  explicit Pending(const Nodes& nodes) : nodes_(nodes) {}

  void add(const Step& step) {
    if (nodes_.uses == nullptr) return;
    for (const Tensor* result : step.results) {
      const bool is_plain = result->type == ggml::kFloat32 || result->type == ggml::kInt32;
      const size_t reads = nodes_.uses->of(*result).size();
      if (reads > 0 && is_plain && result->count() > 0) reads_.emplace_back(result, reads);
    }
    for_each_source(step, nodes_.all, [&](const Tensor& source) {
      if (source.root().op == 0 || source.count() == 0) return;
      const auto found =
          std::ranges::find(reads_.rbegin(), reads_.rend(), &source.root(), &Reads::first);
      if (found != reads_.rend()) --found->second;
    });
  }

  [[nodiscard]] int64_t live() const {
    return std::ranges::count_if(reads_, [](const Reads& node) { return node.second > 0; });
  }

  [[nodiscard]] size_t size() const { return reads_.size(); }

  /// Among the `first` results.
  std::vector<const Tensor*> take_finished(size_t first = SIZE_MAX) {
    reads_.resize(std::min(first, reads_.size()));
    std::vector<const Tensor*> finished;
    for (const auto& [node, reads] : std::exchange(reads_, {})) {
      if (reads == 0) finished.push_back(node);
    }
    return finished;
  }

 private:
  using Reads = std::pair<const Tensor*, size_t>;

  const Nodes& nodes_;
  std::vector<Reads> reads_;
};

}  // namespace

std::vector<const Tensor*> stacks_in_place(const Step& step) {
  std::vector<const Tensor*> stacks;
  for (const Tensor* stack : step.weights) {
    if (step.ids != nullptr && weight_store().state_of(*stack).packed == nullptr)
      stacks.push_back(stack);
  }
  return stacks;
}

std::vector<int> places_left(std::span<Tensor* const> nodes, std::span<const Step> steps) {
  std::vector<bool> is_taken(nodes.size());
  for (const Step& step : steps) {
    for (const int place : step.places) is_taken[place] = true;
  }
  std::vector<int> left;
  for (int place = 0; place < std::ssize(nodes); ++place) {
    if (!is_taken[place] && has_work(*nodes[place])) left.push_back(place);
  }
  return left;
}

std::vector<Run> cut_runs(const Nodes& nodes, std::span<const Step> steps) {
  constexpr int kMostLayerSteps = 96;
  // Each run costs a visit of the threads, and each new one a recording. Few tokens keep their
  // graph for long, and spend little time in a layer.
  constexpr int64_t kFewTokens = 16;
  constexpr int kMostLayersOfFew = 8;
  const std::vector<int> left = places_left(nodes.all, steps);
  std::vector<Run> runs;
  Pending pending(nodes);
  auto next_left = left.begin();
  size_t before_last_layer = 0;
  int layers = 0;  // of the last run; attention and the FFN count apart
  int layer_steps = 0;
  // A trace names each call.
  const bool is_eager = is_tracing() && !has_slices();
  for (const Step& step : steps) {
    const auto earlier_left =
        std::exchange(next_left, std::lower_bound(next_left, left.end(), step.places[0]));
    const bool starts_layer = step.role == Step::Role::Norm && pending.live() <= 1;
    const bool is_full = starts_layer
                             ? layers == kMostLayersOfFew || step.results[0]->ne[1] > kFewTokens
                             : layer_steps == kMostLayerSteps;
    // Reading ahead needs the ids before its run starts. Slices meet only where the model needs it.
    const bool starts_run = runs.empty() || next_left != earlier_left || is_eager ||
                            !stacks_in_place(step).empty() || (!has_slices() && is_full);
    if (starts_run) {
      std::vector<const Tensor*> finished = pending.take_finished();
      if (!runs.empty() && !is_eager) runs.back().temporaries = std::move(finished);
      runs.push_back({.steps = {&step, 0}, .is_eager = is_eager});
    }
    if (starts_run || starts_layer) {
      before_last_layer = pending.size();
      layers = starts_run ? 1 : layers + 1;
      layer_steps = 0;
    }
    ++layer_steps;
    runs.back().steps = {runs.back().steps.data(), &step + 1};
    pending.add(step);
  }
  // An older llama.cpp reads its embeddings without marking them as outputs.
  if (!runs.empty()) runs.back().temporaries = pending.take_finished(before_last_layer);
  return runs;
}

bool loses_a_source(const Nodes& nodes, std::span<const Run> runs) {
  for (const Run& run : runs) {
    const auto is_temporary = [&](const Tensor& node) {
      return std::ranges::count(run.temporaries, &node.root()) > 0;
    };
    const auto is_skipped = [&](const Tensor& node) {
      return std::ranges::any_of(run.steps, [&](const Step& step) {
        return std::ranges::count(step.skipped, &node.root()) > 0;
      });
    };
    const auto is_in_ggml = [&](const Tensor& node) {
      return !is_temporary(node) && !is_skipped(node);
    };
    for (const Step& step : run.steps) {
      bool is_lost = false;
      for (int place = step.places.back(); step.may_have_gaps && place < step.places[0]; ++place) {
        const Tensor& node = *nodes.all[place];
        if (std::ranges::count(step.places, place) > 0 || !has_work(node) || !is_in_ggml(node))
          continue;
        for_each_source(step, nodes.all, [&](const Tensor& source) {
          is_lost |= is_in_ggml(source) && overlap(source, node);
        });
      }
      if (is_lost) return true;
    }
  }
  return false;
}

}  // namespace moemesh::llama
