#include "layer/plan_on_mesh.h"

#include <algorithm>

#include "core/check.h"
#include "dist/collective.h"
#include "dist/state.h"
#include "dist/values.h"
#include "layer/place.h"
#include "spmd/layout.h"

namespace moemesh::layer {

uint64_t fingerprint_weights(const LayerSpec& spec) {
  dist::Key key;
  const auto add = [&](const Tensor* weight) {
    key << *weight
        << (weight->is_distributed() ? 0 : dist::fingerprint_values(*weight, drop_pages));
  };
  std::ranges::for_each(matrices_of(spec), add);
  std::ranges::for_each(biases_of(spec), add);
  add(&spec.token_experts);
  return key.fingerprint();
}

LayerSpec with_copies(LayerSpec spec, const ProcessMesh& mesh, uint64_t fingerprint) {
  const auto replicate = [&](Tensor* weight) {
    if (!weight->defined() || weight->is_distributed()) return;
    *weight = dist::as_copies(*weight, mesh, {"MoeLayer", fingerprint});
  };
  std::ranges::for_each(matrices_of(spec), replicate);
  std::ranges::for_each(biases_of(spec), replicate);
  return spec;
}

MeshPlan::MeshPlan(const LayerSpec& spec, const ProcessMesh& mesh, const std::string& plan,
                   const Machine& machine)
    : mesh_(mesh),
      roles_(choose_roles(spec, {mesh.shape(), mesh.names()}, plan, machine)),
      // A sliced shared expert needs all the tokens on each rank.
      follows_tokens_(plan == "auto" && !spec.shared.up.defined()) {}

LayerSpec MeshPlan::place_share(LayerSpec spec, const LoadOptions& options) {
  // Once the layer is cut up, no rank can tell that another's pieces come from other weights.
  uint64_t fingerprint = 0;
  if (mesh_.size() > 1 && mesh_.coordinate(rank())) {
    fingerprint = fingerprint_weights(spec);
    dist::meet({"MoeLayer", fmt::format("layer {}", spec.layer), fingerprint}, mesh_.ranks());
  }
  const std::vector<PlacedWeight> weights = expert_placements(spec, roles_);
  std::vector<Shape> shapes;
  for (const PlacedWeight& weight : weights) {
    shapes.push_back(weight.tensor->shape());
    *weight.tensor =
        dist::own_piece(dist::as_copies(*weight.tensor, mesh_, {"MoeLayer"}), weight.placements)
            .state()
            .local;
  }
  spec = place(spec, options);
  for (size_t index = 0; index < weights.size(); ++index) {
    Tensor& tensor = *weights[index].tensor;
    tensor = from_local(tensor, mesh_, weights[index].placements, shapes[index]);
  }
  spec_ = with_copies(spec, mesh_, fingerprint);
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

DistTensor MeshPlan::shard_tokens(const Tensor& rows) const {
  if (!mesh_.coordinate(rank())) fail("MoeLayer: rank {} is not on the layer's mesh", rank());
  return shard_tensor(rows, mesh_, token_placements(Placements(roles_.size())));
}

Tensor MeshPlan::run(const Tensor& rows, const std::function<Tensor(const Tensor&)>& block) const {
  if (!rows.is_distributed()) return DistTensor(block(shard_tokens(rows))).full();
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
