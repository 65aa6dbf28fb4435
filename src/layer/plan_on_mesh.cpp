#include "layer/plan_on_mesh.h"

#include "core/check.h"
#include "dist/state.h"
#include "layer/place.h"
#include "spmd/layout.h"

namespace moemesh::layer {

MeshPlan::MeshPlan(const LayerSpec& spec, const ProcessMesh& mesh, const std::string& plan)
    : mesh_(mesh),
      roles_(choose_roles(spec, {mesh.shape(), mesh.names()}, plan)),
      // A sliced shared expert needs all the tokens on each rank.
      follows_tokens_(plan == "auto" && !spec.shared.up.defined()) {}

LayerSpec MeshPlan::place_share(LayerSpec spec, const LoadOptions& options) const {
  const std::vector<PlacedWeight> weights = expert_placements(spec, roles_);
  std::vector<Shape> shapes;
  run_together(mesh_, "MoeLayer", [&] {
    for (const PlacedWeight& weight : weights) {
      shapes.push_back(weight.tensor->shape());
      *weight.tensor = shard_tensor(*weight.tensor, mesh_, weight.placements).state().local;
    }
    spec = place(spec, options);
  });
  for (size_t index = 0; index < weights.size(); ++index) {
    Tensor& tensor = *weights[index].tensor;
    tensor = from_local(tensor, mesh_, weights[index].placements, shapes[index]);
  }
  return spec;
}

Placements MeshPlan::token_placements(const Placements& given) const {
  Placements placements(roles_.size());
  for (size_t dim = 0; dim < roles_.size(); ++dim) {
    // Exchanging tokens never sends more than gathering them, so split ones stay split.
    const bool may_stay_split = follows_tokens_ && roles_[dim] == Role::Experts;
    if (given[dim].splits(0) && (splits_tokens(roles_[dim]) || may_stay_split)) {
      placements[dim] = given[dim];
    } else if (splits_tokens(roles_[dim])) {
      placements[dim] = Shard(0);
    }
  }
  return placements;
}

Tensor MeshPlan::run(const Tensor& rows, const std::function<Tensor(const Tensor&)>& block) const {
  if (!rows.is_distributed()) {
    if (!mesh_.coordinate(rank())) fail("MoeLayer: rank {} is not on the layer's mesh", rank());
    const Placements tokens = token_placements(Placements(roles_.size()));
    return DistTensor(block(shard_tensor(rows, mesh_, tokens))).full();
  }
  const DistTensor given = rows;
  if (given.mesh() != mesh_) {
    fail("MoeLayer: x must lie on the layer's mesh; reshard with a mesh moves it");
  }
  const Placements tokens = token_placements(given.placements());
  return finished_like(block(tokens == given.placements() ? given : reshard(given, tokens)), given);
}

DistTensor finished_like(const DistTensor& y, const DistTensor& x) {
  const Placements finished = spmd::without_terms(x.placements());
  return finished == y.placements() ? y : reshard(y, finished);
}

}  // namespace moemesh::layer
