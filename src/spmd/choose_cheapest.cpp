// The tie-break that ops use: of all valid layouts, the one whose reshards send the fewest bytes.
#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "core/check.h"
#include "core/formats.h"
#include "spmd/strategy.h"

namespace moemesh::spmd {
namespace {

// The search adds one mesh dim at a time and keeps this many candidates. With the eight or so
// strategies that an op has, it is exhaustive up to four mesh dims.
constexpr size_t kBeamWidth = 1024;

struct Cost {
  int64_t bytes = 0;
  int shards_given_up = 0;  // keeps the layouts of one rank, or of no tokens, like the others
  bool changes_any = false;
  int64_t values_to_reduce = 0;  // what Partial outputs leave for later
  uint64_t changed_inputs = 0;   // the first input has the highest bit

  [[nodiscard]] auto in_order() const {
    return std::tie(bytes, shards_given_up, changes_any, values_to_reduce, changed_inputs);
  }
};

struct Candidate {
  std::vector<Strategy> strategies;
  Cost cost;
};

/// The granules worth trying for a letter: those that inputs have, and the least that suits all.
std::vector<int64_t> granule_options(const Problem& problem, char letter) {
  std::vector<int64_t> options;
  const auto offer = [&](int64_t granule) {
    if (std::count(options.begin(), options.end(), granule) == 0) options.push_back(granule);
  };
  int64_t needed = 1;
  for (size_t input = 0; input < problem.inputs.size(); ++input) {
    const size_t dim = problem.signature.inputs[input].find(letter);
    if (dim == std::string::npos) continue;
    needed = std::lcm(needed, problem.inputs[input].granules[dim]);
    const Signature::Group& group = problem.signature.group;
    const int64_t size = letter == group.letter ? group.size_in(input) : 1;
    for (const Placement& placement : problem.inputs[input].placements) {
      if (placement.splits(static_cast<int>(dim))) offer(ceil_div(placement.granule, size));
    }
  }
  offer(needed);
  for (const Signature::Run& run : problem.signature.runs) {
    if (run.letter == letter) offer(std::lcm(run.span_in, run.span_out) / run.span_in);
  }
  return options;
}

bool comes_split(const Problem& problem, char letter, size_t mesh_dim) {
  for (size_t input = 0; input < problem.inputs.size(); ++input) {
    const Placement& placement = problem.inputs[input].placements[mesh_dim];
    if (placement.is_shard() && problem.signature.inputs[input][placement.dim] == letter)
      return true;
  }
  return false;
}

bool reads_terms(const Problem& problem, size_t mesh_dim) {
  for (size_t input = 0; input < problem.inputs.size(); ++input) {
    const bool is_partial = problem.inputs[input].placements[mesh_dim].is_partial();
    if (is_partial && problem.signature.reads(input)) return true;
  }
  return false;
}

/// Terms only pass through. Making new ones costs nothing now and an all-reduce later.
bool can_pass_terms(const Problem& problem, const std::vector<int>& inputs, size_t mesh_dim) {
  bool any_partial = false;
  for (const int input : inputs) {
    const Spec& tensor = problem.inputs[input];
    const bool has_blocks = std::any_of(tensor.granules.begin(), tensor.granules.end(),
                                        [](int64_t granule) { return granule > 1; });
    if (has_blocks || is_quantized(tensor.dtype)) return false;
    any_partial = any_partial || tensor.placements[mesh_dim].is_partial();
  }
  return any_partial;
}

std::vector<Strategy> strategy_options(const Problem& problem, size_t mesh_dim) {
  const Signature& signature = problem.signature;
  std::vector<Strategy> options(1);
  std::string seen(1, kWhole);
  for (const std::string& letters : signature.inputs) {
    for (const char letter : letters) {
      if (seen.find(letter) != std::string::npos) continue;
      seen += letter;
      // Scattering a sum that nothing wants split saves half of an all-reduce, which each later
      // use then pays for by gathering it.
      if (reads_terms(problem, mesh_dim) && !comes_split(problem, letter, mesh_dim)) continue;
      for (const int64_t granule : granule_options(problem, letter)) {
        options.push_back({.cuts = {{letter, granule}}});
      }
    }
  }
  const std::string& pair = signature.exchange;
  if (!pair.empty() && comes_split(problem, pair[0], mesh_dim) &&
      comes_split(problem, pair[1], mesh_dim)) {
    for (const int64_t first : granule_options(problem, pair[0])) {
      for (const int64_t second : granule_options(problem, pair[1])) {
        options.push_back({.cuts = {{pair[0], first}, {pair[1], second}}});
      }
    }
  }
  for (const std::vector<int>& inputs : signature.linear) {
    if (can_pass_terms(problem, inputs, mesh_dim)) options.push_back({.terms = inputs});
  }
  return options;
}

/// The tensors as if the batch had one index for each rank.
std::vector<Spec> with_nominal_batch(std::vector<Spec> tensors,
                                     const std::vector<std::string>& letters,
                                     const Problem& problem) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    for (size_t dim = 0; dim < letters[index].size(); ++dim) {
      if (problem.signature.batch.find(letters[index][dim]) == std::string::npos) continue;
      tensors[index].shape[dim] = mesh_size(problem.mesh) * tensors[index].granules[dim];
    }
  }
  return tensors;
}

class CostModel {
 public:
  CostModel(const Problem& problem, bool batch_invariant)
      : problem_(problem), inputs_(problem.inputs), outputs_(problem.outputs) {
    if (!batch_invariant) return;
    inputs_ = with_nominal_batch(inputs_, problem.signature.inputs, problem);
    outputs_ = with_nominal_batch(outputs_, problem.signature.outputs, problem);
  }

  /// Nothing if the strategies are invalid. Inputs stay as they are on the mesh dims still open.
  std::optional<Cost> cost_of(const std::vector<Strategy>& strategies) {
    Layouts layouts = read_layouts(problem_, strategies);
    if (!align_runs(problem_, layouts)) return std::nullopt;
    Cost cost;
    for (size_t input = 0; input < inputs_.size(); ++input) {
      Placements& to = layouts.inputs[input];
      const auto fits = [&] {
        return first_bad_cut(problem_.inputs[input], problem_.mesh, to) < 0;
      };
      const bool fits_if_the_rest_replicate = fits();
      const Placements& from = inputs_[input].placements;
      for (size_t open = strategies.size(); open < to.size(); ++open) to[open] = from[open];
      if (!fits_if_the_rest_replicate && !fits()) return std::nullopt;
      cost.changed_inputs = cost.changed_inputs << 1 | (to == from ? 0 : 1);
      if (to != from && problem_.signature.reads(input)) cost.bytes += reshard_bytes(input, to);
      for (size_t mesh_dim = 0; mesh_dim < to.size(); ++mesh_dim) {
        if (from[mesh_dim].is_shard() && to[mesh_dim] != from[mesh_dim]) ++cost.shards_given_up;
      }
    }
    cost.changes_any = cost.changed_inputs != 0;
    for (size_t output = 0; output < outputs_.size(); ++output) {
      if (!outputs_[output].defined) continue;
      cost.bytes += bytes_for_terms(output, layouts, strategies);
      for (const Placement& placement : layouts.outputs[output]) {
        if (placement.is_partial()) cost.values_to_reduce += checked_numel(outputs_[output].shape);
      }
    }
    return cost;
  }

 private:
  /// Whether an input is gathered or reduced along a mesh dim, so that others may stay Partial.
  [[nodiscard]] bool pays_to_pass_terms(const Layouts& layouts, size_t mesh_dim) const {
    for (size_t input = 0; input < inputs_.size(); ++input) {
      const bool came_whole = inputs_[input].placements[mesh_dim].is_replicate();
      if (!came_whole && layouts.inputs[input][mesh_dim].is_replicate()) return true;
    }
    return false;
  }

  /// Two choices look cheap now, even if they move weights, and so also pay for the reduction that
  /// they leave. Splitting a summed letter that no input came split on leaves a reduce-scatter.
  /// Passing terms at a cost leaves an all-reduce, which is two of those.
  [[nodiscard]] int64_t bytes_for_terms(size_t output, const Layouts& layouts,
                                        const std::vector<Strategy>& strategies) const {
    int64_t terms = 1;
    int64_t copies = 1;
    int64_t passes = 1;
    for (size_t mesh_dim = 0; mesh_dim < strategies.size(); ++mesh_dim) {
      if (layouts.outputs[output][mesh_dim].is_shard()) continue;
      const auto& [cuts, passed] = strategies[mesh_dim];
      const bool is_new = !cuts.empty() && !comes_split(problem_, cuts.front().letter, mesh_dim);
      const bool is_put_off = !passed.empty() && pays_to_pass_terms(layouts, mesh_dim);
      (is_new || is_put_off ? terms : copies) *= problem_.mesh[mesh_dim];
      if (is_put_off) passes = 2;
    }
    return bytes_of(checked_numel(outputs_[output].shape) * copies * (terms - 1) * passes,
                    DType::Float32);
  }

  int64_t reshard_bytes(size_t input, const Placements& to) {
    Shape key{static_cast<int64_t>(input)};
    for (const Placement& placement : to) {
      key.insert(key.end(),
                 {static_cast<int64_t>(placement.kind), placement.dim, placement.granule});
    }
    const auto [entry, is_new] = known_bytes_.try_emplace(std::move(key), 0);
    if (is_new) {
      for (const ReshardStep& step : plan_reshard(inputs_[input], problem_.mesh, to)) {
        entry->second += step.bytes;
      }
    }
    return entry->second;
  }

  const Problem& problem_;
  std::vector<Spec> inputs_;
  std::vector<Spec> outputs_;
  std::map<Shape, int64_t> known_bytes_;
};

}  // namespace

std::vector<Strategy> cheapest_strategies(const Problem& problem, bool batch_invariant) {
  CostModel model(problem, batch_invariant);
  std::vector<Candidate> beam(1);
  for (size_t mesh_dim = 0; mesh_dim < problem.mesh.size(); ++mesh_dim) {
    const std::vector<Strategy> options = strategy_options(problem, mesh_dim);
    std::vector<Candidate> longer;
    for (const Candidate& candidate : beam) {
      for (const Strategy& option : options) {
        std::vector<Strategy> strategies = candidate.strategies;
        strategies.push_back(option);
        if (const auto cost = model.cost_of(strategies)) {
          longer.push_back({std::move(strategies), *cost});
        }
      }
    }
    if (longer.empty()) return std::vector<Strategy>(problem.mesh.size());
    std::stable_sort(longer.begin(), longer.end(), [](const Candidate& a, const Candidate& b) {
      return a.cost.in_order() < b.cost.in_order();
    });
    longer.resize(std::min(longer.size(), kBeamWidth));
    beam = std::move(longer);
  }
  return beam.front().strategies;
}

}  // namespace moemesh::spmd
