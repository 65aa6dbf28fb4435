// The ways in which one mesh dim can share an op's work. Both tie-breaks pick one for each mesh
// dim, and the layouts are read back from those.
#pragma once

#include <optional>
#include <vector>

#include "spmd/signature.h"

namespace moemesh::spmd {

struct Cut {
  char letter;
  int64_t granule;
};

/// With neither cuts nor terms, every rank does all the work.
struct Strategy {
  std::vector<Cut> cuts{};   ///< One letter, or the two of an exchange.
  std::vector<int> terms{};  ///< The inputs that stay Partial.
};

/// The problem's signature with a letter for every dim of every tensor; dims that only repeat
/// along a letter are kWhole.
Signature resolved_signature(const Problem& problem);

/// The layouts under `strategies`, one for each of the first mesh dims; the rest replicate.
Layouts read_layouts(const Problem& problem, const std::vector<Strategy>& strategies);

/// Gives a reshape's output the granules under which its pieces are the input's, if there are any.
bool align_runs(const Problem& problem, Layouts& layouts);

/// Paddle's merge: the first claim on a mesh dim wins, and two claims on one letter are an error.
std::vector<Strategy> first_strategies(const Problem& problem);

/// The valid strategies that send the fewest bytes.
std::vector<Strategy> cheapest_strategies(const Problem& problem, bool batch_invariant);

}  // namespace moemesh::spmd
