// The tie-break that gives PaddlePaddle's answers. Sizes and costs play no part in it.
#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "spmd/strategy.h"

namespace moemesh::spmd {
namespace {

struct Claim {
  char letter;
  size_t input;
  std::vector<int> mesh_dims;
};

std::string mesh_dims_text(const std::vector<int>& mesh_dims) {
  return shape_text(Shape(mesh_dims.begin(), mesh_dims.end()));
}

/// The letters that inputs come sharded on, in the order in which they are first met.
std::vector<Claim> collect_claims(const Problem& problem) {
  const Signature& signature = problem.signature;
  std::vector<Claim> claims;
  for (size_t input = 0; input < problem.inputs.size(); ++input) {
    if (static_cast<int>(input) == signature.paddle.follower) continue;
    const Spec& tensor = problem.inputs[input];
    const DimsMapping mapping =
        dims_mapping(tensor.placements, static_cast<int>(tensor.shape.size()));
    std::vector<size_t> order(mapping.size());
    std::iota(order.begin(), order.end(), 0);
    const std::vector<int>& transposed = signature.paddle.transposed;
    if (std::count(transposed.begin(), transposed.end(), static_cast<int>(input)) > 0) {
      std::iter_swap(order.end() - 2, order.end() - 1);
    }
    for (const size_t dim : order) {
      const char letter = signature.inputs[input][dim];
      if (letter == kWhole || mapping[dim].empty()) continue;
      if (signature.broadcasts && tensor.shape[dim] == 1) continue;
      const auto earlier = std::find_if(claims.begin(), claims.end(),
                                        [&](const Claim& claim) { return claim.letter == letter; });
      if (earlier == claims.end()) {
        claims.push_back({letter, input, mapping[dim]});
      } else if (earlier->mesh_dims != mapping[dim]) {
        fail(
            "{}: input {} splits its dim {} over mesh dims {}, and input {} splits the same axis "
            "over {}; tie_break=\"cost\" settles such conflicts",
            problem.op, input, dim, mesh_dims_text(mapping[dim]), earlier->input,
            mesh_dims_text(earlier->mesh_dims));
      }
    }
  }
  return claims;
}

/// Where a reshape splits a dim, the first new dim must divide evenly among the ranks.
bool survives_reshape(const Problem& problem, const Claim& claim) {
  int64_t ranks = 1;
  for (const int mesh_dim : claim.mesh_dims) ranks *= problem.mesh[mesh_dim];
  for (const Signature::Run& run : problem.signature.runs) {
    if (run.letter != claim.letter || run.span_out == 1) continue;
    return problem.outputs[0].shape[problem.signature.outputs[0].find(run.letter)] % ranks == 0;
  }
  return true;
}

}  // namespace

std::vector<Strategy> first_strategies(const Problem& problem) {
  const Signature& signature = problem.signature;
  std::vector<Strategy> strategies(problem.mesh.size());
  for (const Claim& claim : collect_claims(problem)) {
    if (!survives_reshape(problem, claim)) continue;
    for (const int mesh_dim : claim.mesh_dims) {
      std::vector<Cut>& cuts = strategies[mesh_dim].cuts;
      const bool completes_exchange =
          cuts.size() == 1 && std::string{cuts[0].letter, claim.letter} == signature.exchange;
      if (cuts.empty() || completes_exchange) {
        cuts.push_back({claim.letter, problem.inputs[claim.input].placements[mesh_dim].granule});
      }
    }
  }
  for (size_t mesh_dim = 0; mesh_dim < strategies.size(); ++mesh_dim) {
    if (signature.paddle.keeps_partial && problem.inputs[0].placements[mesh_dim].is_partial()) {
      strategies[mesh_dim].terms = {0};
    }
  }
  return strategies;
}

}  // namespace moemesh::spmd
