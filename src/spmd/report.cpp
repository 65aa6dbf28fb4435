#include "spmd/report.h"

#include "spmd/reshard_plan.h"

namespace moemesh::spmd {

SpmdTensor report(std::string_view name, const Spec& tensor, const Shape& mesh,
                  const Placements& to) {
  SpmdTensor result{std::string(name), tensor.shape, tensor.dtype, tensor.placements, to, {}};
  for (const ReshardStep& step : plan_reshard(tensor, mesh, to)) {
    result.reshard.push_back({std::string(move_name(step.move)), step.bytes / mesh_size(mesh)});
  }
  // The first pieces of a split are the longest.
  const Box largest = box_at(tensor.shape, mesh, to, Shape(mesh.size(), 0));
  result.local_bytes = bytes_of(box_numel(largest), local_dtype(tensor.dtype, to));
  return result;
}

}  // namespace moemesh::spmd
