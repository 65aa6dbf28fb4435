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

/// This rank's piece of a DistTensor after `steps`. The trace books the change under `argument`.
Tensor run_reshard(std::string_view op, std::string_view argument, const Tensor& tensor,
                   const std::vector<spmd::ReshardStep>& steps);
void trace_reshard(std::string_view argument, const Placements& from, const Placements& to,
                   int64_t bytes_sent);

struct PieceOutline {
  Tensor piece;
  bool is_view;  ///< of the piece before; otherwise it has no data
};

/// What run_reshard would make of `piece`, or with `dequantizes` of its values.
PieceOutline outline_after(const Tensor& tensor, const Tensor& piece,
                           const std::vector<spmd::ReshardStep>& steps, bool dequantizes);

/// The public reshards, within the trace event of `op`. The placements have been checked.
DistTensor reshard_within(std::string_view op, std::string_view argument, const DistTensor& tensor,
                          const Placements& to);
DistTensor reshard_across(std::string_view op, const DistTensor& tensor, const Placements& to,
                          const ProcessMesh& mesh);

/// The ranks of either mesh, those of `first` first.
std::vector<int> ranks_of_both(const ProcessMesh& first, const ProcessMesh& second);

}  // namespace moemesh::dist
