// Makes copies equal that ranks on unlike processors have rounded differently.
//
// Ranks that differ only along some mesh dims hold copies, and the first of them holds the
// original. The whole mesh meets to compare fingerprints, and values move only to a rank whose own
// differ.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "dist/collective.h"
#include "spmd/layout.h"

namespace moemesh::dist {

/// For arrays that enter a mesh. Replaces each array of floats by its original, if the two differ
/// by no more than rounding. Returns the fingerprint of all the arrays as they then are, by which
/// the ranks refuse any other difference. Without floats, the ranks do not meet.
uint64_t settle_rounding(std::string_view op, const ProcessMesh& mesh,
                         const std::vector<int>& mesh_dims, std::span<Tensor> arrays);

/// The same for arrays that every rank has.
inline uint64_t settle_rounding(std::string_view op, const ProcessMesh& mesh,
                                std::span<Tensor> arrays) {
  return settle_rounding(op, mesh, spmd::dims_with_copies(mesh.shape(), Placements(mesh.ndim())),
                         arrays);
}

/// For the results of a discrete choice, which rounding can turn either way. Replaces all of them
/// by their originals. `purpose` must cover their shapes.
void settle_choices(const Purpose& purpose, const ProcessMesh& mesh,
                    const std::vector<int>& mesh_dims, std::span<Tensor> results);

/// Where in the mesh the original lies, for the copy at `position`.
int64_t original_of(const Shape& mesh, const std::vector<int>& mesh_dims, int64_t position);

}  // namespace moemesh::dist
