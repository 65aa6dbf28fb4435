#include "spmd/strategy.h"

#include <algorithm>

#include "moemesh/runtime.h"

namespace moemesh::spmd {
namespace {

void fill_letters(std::vector<std::string>& letters, const std::vector<Spec>& tensors) {
  letters.resize(tensors.size());
  for (size_t index = 0; index < tensors.size(); ++index) {
    letters[index].resize(tensors[index].shape.size(), kWhole);
  }
}

void hide_repeats(std::vector<std::string>& letters, const std::vector<Spec>& tensors,
                  const std::string& longer_letters) {
  for (size_t index = 0; index < tensors.size(); ++index) {
    for (size_t dim = 0; dim < letters[index].size(); ++dim) {
      char& letter = letters[index][dim];
      if (tensors[index].shape[dim] == 1 && longer_letters.find(letter) != std::string::npos) {
        letter = kWhole;
      }
    }
  }
}

/// The tensor has `size` indices for each one of the letter `grouped`.
std::optional<Placement> shard_under(const Strategy& strategy, const std::string& letters,
                                     char grouped, int64_t size) {
  for (const Cut& cut : strategy.cuts) {
    const size_t dim = letters.find(cut.letter);
    if (dim == std::string::npos) continue;
    return Shard(static_cast<int>(dim), cut.granule * (cut.letter == grouped ? size : 1));
  }
  return std::nullopt;
}

Placement input_placement(const Signature& signature, const Strategy& strategy, int input) {
  const bool is_term = std::count(strategy.terms.begin(), strategy.terms.end(), input) > 0;
  const bool counts_once = signature.addend && signature.addend->input == input &&
                           !strategy.cuts.empty() &&
                           signature.addend->letter == strategy.cuts.front().letter;
  if (is_term || counts_once) return Partial();
  return shard_under(strategy, signature.inputs[input], signature.group.letter,
                     signature.group.size_in(input))
      .value_or(Replicate());
}

Placement output_placement(const Signature& signature, const Strategy& strategy, size_t output) {
  if (strategy.cuts.empty() && strategy.terms.empty()) return Replicate();
  return shard_under(strategy, signature.outputs[output], signature.group.letter,
                     signature.group.size)
      .value_or(Partial());
}

bool cuts_coincide(const Problem& problem, const Signature::Run& run, const Layouts& layouts) {
  const auto in = static_cast<int>(problem.signature.inputs.back().find(run.letter));
  const auto out = static_cast<int>(problem.signature.outputs[0].find(run.letter));
  for (int64_t position = 0; position < mesh_size(problem.mesh); ++position) {
    const Shape at = coordinate_at(problem.mesh, position);
    const Range before =
        range_at(problem.inputs.back().shape[in], in, problem.mesh, layouts.inputs.back(), at);
    const Range after =
        range_at(problem.outputs[0].shape[out], out, problem.mesh, layouts.outputs[0], at);
    if (before.end * run.span_in != after.end * run.span_out) return false;
  }
  return true;
}

/// A gradient op makes its forward op's choice again, and must make it on the same ranks. So
/// neither out_grad nor the outputs have a say in the layout.
Problem as_when_first_chosen(Problem problem) {
  if (const int out_grad = problem.signature.paddle.follower; out_grad >= 0) {
    problem.inputs[out_grad] = {
        .shape = {}, .granules = {}, .placements = Placements(problem.mesh.size())};
    problem.signature.inputs[out_grad].clear();
  }
  problem.outputs.clear();
  problem.signature.outputs.clear();
  return problem;
}

std::vector<Strategy> choose_strategies(const Problem& problem, TieBreak tie_break) {
  if (tie_break == TieBreak::First) return first_strategies(problem);
  return cheapest_strategies(problem.signature.chooses ? as_when_first_chosen(problem) : problem,
                             tie_break == TieBreak::BatchInvariantCost);
}

}  // namespace

Signature resolved_signature(const Problem& problem) {
  Signature signature = problem.signature;
  fill_letters(signature.inputs, problem.inputs);
  fill_letters(signature.outputs, problem.outputs);
  if (!signature.broadcasts) return signature;
  std::string longer_letters;
  for (size_t input = 0; input < problem.inputs.size(); ++input) {
    for (size_t dim = 0; dim < signature.inputs[input].size(); ++dim) {
      if (problem.inputs[input].shape[dim] != 1) longer_letters += signature.inputs[input][dim];
    }
  }
  hide_repeats(signature.inputs, problem.inputs, longer_letters);
  hide_repeats(signature.outputs, problem.outputs, longer_letters);
  return signature;
}

Layouts read_layouts(const Problem& problem, const std::vector<Strategy>& strategies) {
  const Signature& signature = problem.signature;
  Layouts layouts;
  layouts.inputs.assign(problem.inputs.size(), Placements(problem.mesh.size()));
  layouts.outputs.assign(problem.outputs.size(), Placements(problem.mesh.size()));
  for (size_t mesh_dim = 0; mesh_dim < strategies.size(); ++mesh_dim) {
    const Strategy& strategy = strategies[mesh_dim];
    for (size_t input = 0; input < problem.inputs.size(); ++input) {
      if (!problem.inputs[input].defined) continue;
      layouts.inputs[input][mesh_dim] =
          input_placement(signature, strategy, static_cast<int>(input));
    }
    for (size_t output = 0; output < problem.outputs.size(); ++output) {
      if (!problem.outputs[output].defined) continue;
      layouts.outputs[output][mesh_dim] = output_placement(signature, strategy, output);
    }
    if (strategy.cuts.size() > 1) layouts.exchange_dims.push_back(static_cast<int>(mesh_dim));
  }
  return layouts;
}

bool align_runs(const Problem& problem, Layouts& layouts) {
  bool aligned = true;
  for (const Signature::Run& run : problem.signature.runs) {
    if (run.span_in == run.span_out) continue;
    const auto dim = static_cast<int>(problem.signature.outputs[0].find(run.letter));
    const int64_t values = problem.outputs[0].shape[dim] * run.span_out;
    const auto try_granules = [&](bool scaled) {
      for (size_t mesh_dim = 0; mesh_dim < problem.mesh.size(); ++mesh_dim) {
        Placement& placement = layouts.outputs[0][mesh_dim];
        if (!placement.splits(dim)) continue;
        const int64_t unit =
            std::min(layouts.inputs.back()[mesh_dim].granule, values / run.span_in);
        placement.granule = scaled ? std::max<int64_t>(unit * run.span_in / run.span_out, 1) : 1;
      }
      return cuts_coincide(problem, run, layouts);
    };
    aligned = (try_granules(false) || try_granules(true)) && aligned;
  }
  return aligned;
}

TieBreak cost_tie_break() {
  return batch_invariant() ? TieBreak::BatchInvariantCost : TieBreak::Cost;
}

Layouts infer_layouts(const Problem& problem, TieBreak tie_break) {
  Problem resolved = problem;
  resolved.signature = resolved_signature(problem);
  for (auto* tensors : {&resolved.signature.inputs, &resolved.signature.outputs}) {
    for (std::string& letters : *tensors)
      std::ranges::replace(letters, problem.signature.tiles.letter, kWhole);
  }
  Layouts layouts = read_layouts(resolved, choose_strategies(resolved, tie_break));
  if (problem.signature.chooses) {
    layouts.choice_dims = dims_with_copies(problem.mesh, layouts.outputs.front());
  }
  align_runs(resolved, layouts);
  for (size_t input = 0; input < problem.inputs.size(); ++input) {
    if (!problem.signature.reads(input)) layouts.inputs[input] = problem.inputs[input].placements;
    layouts.reshards.push_back(
        plan_reshard(problem.inputs[input], problem.mesh, layouts.inputs[input]));
  }
  return layouts;
}

}  // namespace moemesh::spmd
