// The parts of a graph that we compute. Each is one node, or several that stand together.
#pragma once

#include <cmath>
#include <span>
#include <unordered_map>
#include <variant>
#include <vector>

#include "node_kinds.h"

namespace moemesh::llama {

/// The result is a MUL_MAT or a MUL_MAT_ID.
struct Product {};

/// weights @ x * scale + bias, for the chosen experts.
struct Projection {
  Tensor* weights = nullptr;
  Tensor* scale = nullptr;
  Tensor* bias = nullptr;
  /// Gate and up may be halves of the same tensors.
  int64_t first_row = 0;
  int64_t rows = 0;
};

struct ExpertLayer {
  Tensor* x = nullptr;
  Tensor* ids = nullptr;
  /// Null if the result is each expert's output, which later nodes weight and sum.
  Tensor* routing_weights = nullptr;
  bool weights_input = false;

  /// `gate` has no weights if the activation has no gate.
  Projection gate, up, down;
  int64_t activation = MOEMESH_ACTIVATION_SILU;
  double alpha = 1;
  double clamp = INFINITY;
  double up_offset = 0;
};

/// The weighted sum of each token's expert outputs.
struct SlotSum {
  static constexpr int64_t kMostSlots = 1024;

  Tensor* slots;
  Tensor* routing_weights;
};

struct Step {
  using Work = std::variant<Product, ExpertLayer, SlotSum>;

  int first_node;
  int last_node;
  Tensor* result;  ///< The last node. Nothing reads the others.
  Work work;

  /// The matrices that it multiplies by.
  [[nodiscard]] std::vector<Tensor*> weights() const;
  /// What chooses among them; null if they are no stacks of experts.
  [[nodiscard]] const Tensor* ids() const;
};

/// How often the nodes of a whole graph read each tensor.
using Uses = std::unordered_map<const Tensor*, int>;

Uses count_uses(std::span<Tensor* const> nodes);

/// What the CPU is asked to compute. Beside another device it is only a part of the graph.
struct Nodes {
  std::span<Tensor* const> all;
  /// Null if anyone may read any node, which then must all be computed.
  const Uses* uses;

  /// Nothing unless the taken nodes stand together, and only the last is read elsewhere.
  [[nodiscard]] std::optional<Step> step_of(std::span<const Tensor* const> taken, int last_node,
                                            const Step::Work& work) const;
};

/// In the graph's order. The host's kernels have confirmed every kind of node in them.
std::vector<Step> find_steps(const Nodes& nodes, const ggml::Compute& compute);

}  // namespace moemesh::llama
