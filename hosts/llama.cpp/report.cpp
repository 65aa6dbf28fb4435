#include "report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "buffers.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

using List = std::vector<std::string>;

void append_count(List& list, int64_t count, const char* noun) {
  if (count > 0) list.push_back(fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s"));
}

void append_bytes(List& list, size_t bytes, const char* state) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  if (bytes > 0) list.push_back(fmt::format("{:.1f} MiB {}", mebibytes, state));
}

std::string joined(const List& list, const char* if_empty) {
  return list.empty() ? if_empty : fmt::to_string(fmt::join(list, ", "));
}

/// Whether the first step's slots go to our own sum, or to a GPU, which the scheduler prefers.
bool is_summed_elsewhere(std::span<const Step> steps, std::span<const Tensor* const> left) {
  const auto is_result = [&](const Tensor* source) {
    return source != nullptr && &source->root() == steps[0].results[0];
  };
  const auto reads_it = [&](const Tensor* node) {
    return std::ranges::any_of(node->src, is_result);
  };
  if (steps.size() == 1) return std::ranges::none_of(left, reads_it);
  return std::ranges::any_of(steps, [&](const Step& step) {
    return step.role == Step::Role::SlotSum && std::ranges::any_of(step.skipped, reads_it);
  });
}

void print_unless_repeated(const std::string& text) {
  static auto* const latest = new std::pair<std::mutex, std::string>();
  const std::lock_guard lock(latest->first);
  // Not through ggml's log, which many programs silence.
  if (std::exchange(latest->second, text) != text) std::fputs(text.c_str(), stderr);
}

}  // namespace

void Report::count(std::span<const Step> steps, std::span<const moemesh_sharing> sharing,
                   std::span<const Tensor* const> left, bool has_callback) {
  ++graph_.parts;
  graph_.has_callback = has_callback;
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    Step::Role role = step->role;
    if (role == Step::Role::PartOfLayer && is_summed_elsewhere({step, steps.end()}, left))
      role = Step::Role::ExpertLayer;
    graph_.is_warm_up |=
        role == Step::Role::PartOfLayer && step->ids->ne[0] == step->weights[0]->ne[2];
    ++graph_.roles[role];
    // Float32 matrices are a few routers.
    for (const Tensor* weights : step->weights) {
      if (weights->type != ggml::kFloat32 || step->ids != nullptr) count_weights(*weights);
    }
  }
  graph_.steps += std::ssize(steps);
  for (const moemesh_sharing& run : sharing) {
    graph_.shared_runs += run.weight_bytes > 0 ? 1 : 0;
    graph_.sharing.reductions += run.reductions;
    graph_.sharing.gathers += run.gathers;
    graph_.sharing.unshared_ops += run.unshared_ops;
    graph_.sharing.weight_bytes += run.weight_bytes;
    graph_.sharing.busiest_bytes += run.busiest_bytes;
  }
  for (const Tensor* node : left) {
    ++graph_.left[ggml::op_desc(node)];
    const Op op = op_of(*node);
    if (op != Op::MulMat && op != Op::MulMatId) continue;
    const Tensor& weights = *node->src[0];
    if (is_model_weight(weights) && !format_of(weights.type)) {
      graph_.missing_formats.insert(ggml::type_name(weights.type));
    }
  }
}

void Report::count_weights(const Tensor& weights) {
  if (!graph_.weights.insert(weights.data).second) return;
  const auto [packed, lacks_room, is_read_by_gpu] = weight_store().state_of(weights);
  (packed == nullptr     ? graph_.in_place_bytes
   : packed->is_spread() ? graph_.spread_bytes
                         : graph_.packed_bytes) += ggml::nbytes(&weights);
  if (packed != nullptr) graph_.extra_bytes += packed->extra_bytes();
  graph_.lacks_room |= lacks_room;
  graph_.is_read_by_gpu |= is_read_by_gpu;
}

void Report::end_graph(bool is_beside_gpu) {
  if (graph_.parts == 0 || graph_.is_warm_up) return;
  if (std::ssize(graph_.weights) > std::max<int64_t>(most_weights_, is_beside_gpu ? 0 : -1))
    print();
}

void Report::finish() {
  if (graph_.parts > 0 && most_weights_ < 0) succeeds("cannot report", [&] { print(); });
}

std::string Report::line_on_slices() const {
  moemesh_slices slices{};
  if (graph_.shared_runs == 0 || moemesh_slices_describe(&slices) != MOEMESH_OK) return "";
  const moemesh_sharing& sharing = graph_.sharing;
  List ranks, costs;
  append_count(ranks, slices.ranks, "rank");
  append_count(costs, graph_.shared_runs, "run");
  append_count(costs, sharing.reductions, "reduction");
  append_count(costs, sharing.gathers, "gather");
  append_count(costs, sharing.unshared_ops, "unshared op");
  return fmt::format(
      "moemesh: slices: {} on {}; a batch takes {}; the busiest reads {:.3f} of a token's "
      "weights\n",
      slices.count, ranks[0], joined(costs, ""), sharing.busiest_bytes / sharing.weight_bytes);
}

void Report::print() {
  most_weights_ = std::ssize(graph_.weights);
  List steps;
  append_count(steps, graph_.roles[Step::Role::ExpertLayer], "fused expert layer");
  append_count(steps, graph_.roles[Step::Role::PartOfLayer], "partly fused expert layer");
  append_count(steps, graph_.roles[Step::Role::ExpertProduct], "expert product");
  append_count(steps, graph_.roles[Step::Role::Attention], "attention layer");
  append_count(steps, graph_.roles[Step::Role::Recurrence], "recurrent layer");
  append_count(steps, graph_.roles[Step::Role::DenseProduct], "dense product");
  if (steps.empty()) append_count(steps, graph_.steps, "small step");
  std::string work = joined(steps, "nothing");
  if (graph_.is_read_by_gpu) work += "; large batches stay with the GPU";
  if (graph_.has_callback) work += "; a callback reads the nodes, so none are fused";

  List sizes;
  append_bytes(sizes, graph_.spread_bytes, "in slices");
  append_bytes(sizes, graph_.packed_bytes, "packed");
  append_bytes(sizes, graph_.extra_bytes, "more for the fast layout (--pack compact saves that)");
  append_bytes(sizes, graph_.in_place_bytes, "in place");
  std::string weights = joined(sizes, "none on the CPU that it can multiply faster");
  if (graph_.lacks_room) weights += " for lack of memory";
  if (!graph_.missing_formats.empty()) {
    weights += fmt::format("; ggml keeps those in {}", fmt::join(graph_.missing_formats, ", "));
  }
  List left;
  for (const auto& [op, count] : graph_.left) left.push_back(fmt::format("{} {}", count, op));
  print_unless_repeated(
      fmt::format("moemesh: took over {}\nmoemesh: weights: {}\n{}moemesh: left to ggml: {}\n",
                  work, weights, line_on_slices(), joined(left, "nothing")));
}

}  // namespace moemesh::llama
