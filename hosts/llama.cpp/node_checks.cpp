#include "node_checks.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>

#include "node_samples.h"
#include "steps.h"

namespace moemesh::llama {
namespace {

/// Writes what the kind's `meaning` makes of a sample.
void apply_meaning(const NodeKind& kind, const Tensor& node) {
  const int64_t slots = node.ne[1];
  const auto operand = [&](int source, Operands chooses_row, int64_t slot, int64_t column) {
    const Tensor& tensor = *node.src.at(source);
    const int64_t row = kind.operands != chooses_row
                            ? slot % slots
                            : static_cast<int32_t*>(node.src.at(source + 1)->data)[slot];
    const int64_t token = slot / slots % tensor.ne[2];
    const int64_t first = tensor.ne[0] * (row % tensor.ne[1] + tensor.ne[1] * token);
    return static_cast<float*>(tensor.data)[first + column % tensor.ne[0]];
  };
  const bool has_b = node.src[1] != nullptr && kind.operands != Operands::RowsOfA;
  auto* result = static_cast<float*>(node.data);
  for (int64_t slot = 0; slot < slots * node.ne[2]; ++slot) {
    for (int64_t column = 0; column < node.ne[0]; ++column) {
      *result++ = kind.meaning(operand(0, Operands::RowsOfA, slot, column),
                               has_b ? operand(1, Operands::RowsOfB, slot, column) : 0, node);
    }
  }
}

void rank_rows(const Tensor& node) {
  for (int64_t first = 0; first < node.count(); first += node.ne[0]) {
    const std::span places(static_cast<int32_t*>(node.data) + first, node.ne[0]);
    const float* values = static_cast<float*>(node.src[0]->data) + first;
    std::iota(places.begin(), places.end(), 0);
    std::ranges::sort(places, std::greater(), [&](int32_t place) { return values[place]; });
  }
}

void compute_ours(const NodeKind& kind, const Tensor& node) {
  if (kind.meaning != nullptr) return apply_meaning(kind, node);
  if (kind.operands == Operands::Ranked) return rank_rows(node);
  const OwnedContext context = create_context();
  Calls calls = Calls::at_once(context.get());
  step_for(node).value().translate(calls);
}

bool are_close(const NodeKind& kind, const std::vector<float>& ours,
               const std::vector<float>& theirs) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < ours.size(); ++index) {
    if (!std::isfinite(ours[index]) && !std::isfinite(theirs[index])) continue;
    error += std::pow(double{ours[index]} - theirs[index], 2);
    size += std::pow(double{ours[index]}, 2);
  }
  // Both sides round a product's activations to 8 bits. ggml has used float16 in GELU and
  // attention.
  const double tolerance = kind.operands == Operands::Product ? 0.03
                           : kind.op == Op::Attention         ? 0.01
                                                              : 0.002;
  return std::sqrt(error) <= tolerance * std::sqrt(size);
}

}  // namespace

bool passes_check(const Tensor& node, const ggml::Compute& compute) {
  const NodeKind& kind = *kind_of(node);
  if (kind.operands == Operands::None || node.count() == 0) return true;
  if (trust_in(kind, node) != Trust::Unchecked) return trust_in(kind, node) == Trust::Agrees;
  std::string subject = "ggml keeps " + std::string(kind.name);
  if (kind.operands == Operands::Product)
    subject += std::string(" in ") + ggml::type_name(node.src[0]->type);
  const bool agrees = succeeds(subject.c_str(), [&] {
    const Sample theirs(kind, node);
    const ggml::OwnedContext context = ggml::make_context(0, 1);
    ggml::Graph* graph = ggml::new_graph_custom(context.get(), 1, false);
    ggml::graph_add_node(graph, theirs.node());
    if (compute(graph) == ggml::kFailed) throw std::runtime_error("its own kernel fails");
    const Sample ours(kind, node);
    compute_ours(kind, *ours.node());
    if (!are_close(kind, ours.values(), theirs.values())) {
      throw std::runtime_error("its own kernel gives other results than we expect");
    }
  });
  trust_in(kind, node) = agrees ? Trust::Agrees : Trust::Differs;
  return agrees;
}

}  // namespace moemesh::llama
