// The parts of a graph that we compute. Each is one node, or several that one call replaces.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "calls.h"
#include "node_kinds.h"

namespace moemesh::llama {

struct Step {
  enum class Role : uint8_t {
    Other,
    Norm,
    DenseProduct,
    ExpertProduct,
    ExpertLayer,
    PartOfLayer,  ///< Its result is each expert's output, which later nodes weight and sum.
    SlotSum,
    Attention,
    Recurrence,
  };

  /// The nodes that it writes. It runs in the place of the first, which is its last node.
  std::vector<const Tensor*> results;
  std::function<void(Calls&)> translate;
  Role role = Role::Other;
  /// The other nodes that it replaces. Nothing else may read them.
  std::vector<const Tensor*> skipped = {};
  /// The matrices that it multiplies by, and what chooses among them if they are experts.
  std::vector<Tensor*> weights = {};
  const Tensor* ids = nullptr;
  /// Whether other nodes may stand between its own.
  bool may_have_gaps = false;

  /// The places of its nodes, in descending order. find_steps() fills it.
  std::vector<int> places = {};
};

/// Who reads each node's memory, in a whole graph.
class Uses {
 public:
  struct Use {
    const Tensor* reader;  ///< Null for the host itself.
    const Tensor* source;  ///< The node, or a view of it.
  };

  Uses() = default;
  explicit Uses(std::span<Tensor* const> nodes);

  [[nodiscard]] std::span<const Use> of(const Tensor& node) const;

 private:
  std::vector<const Tensor*> roots_;  // sorted, one for each use
  std::vector<Use> uses_;
};

/// What the CPU is asked to compute. Beside another device it is only a part of the graph.
struct Nodes {
  std::span<Tensor* const> all;
  /// Null if anyone may read any node, which then must all be computed.
  const Uses* uses;
  bool allows_gaps = true;
};

/// Whether ggml would write anything for the node.
inline bool has_work(const Tensor& node) { return !is_idle(node) && node.count() > 0; }

/// In the graph's order. The host's kernels have confirmed every kind of node in them.
std::vector<Step> find_steps(const Nodes& nodes, const ggml::Compute& compute);

/// Calls visit(source) for each that the step's nodes read, once for each time.
template <class Visit>
void for_each_source(const Step& step, std::span<Tensor* const> nodes, const Visit& visit) {
  for (const int place : step.places) {
    for (const Tensor* source : nodes[place]->src) {
      if (source != nullptr) visit(*source);
    }
  }
}

}  // namespace moemesh::llama
