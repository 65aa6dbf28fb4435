// Moves the data as a reshard plan says.
#pragma once

#include <string_view>
#include <vector>

#include "dist/collective.h"
#include "dist/state.h"
#include "spmd/reshard_plan.h"

namespace moemesh::dist {

/// The ranks that differ from `coordinate` only along `mesh_dims`.
std::vector<int> ranks_along(const ProcessMesh& mesh, const Shape& coordinate,
                             const std::vector<int>& mesh_dims);

/// This rank's piece of `tensor` after `steps`; a plain tensor starts as replicated. The trace
/// books the change under `argument`, and the ranks must agree on `lineage`.
Tensor run_reshard(std::string_view op, std::string_view argument, const Tensor& tensor,
                   const ProcessMesh& mesh, const Shape& coordinate,
                   const std::vector<spmd::ReshardStep>& steps, const Lineage& lineage);

/// The public reshards, within the trace event of `op`. The placements have been checked.
DistTensor reshard_within(std::string_view op, std::string_view argument, const DistTensor& tensor,
                          const Placements& to);
DistTensor reshard_across(std::string_view op, const DistTensor& tensor, const Placements& to,
                          const ProcessMesh& mesh);

/// The ranks of either mesh, those of `first` first.
std::vector<int> ranks_of_both(const ProcessMesh& first, const ProcessMesh& second);

}  // namespace moemesh::dist
