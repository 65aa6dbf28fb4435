#pragma once

#include <functional>

#include "layer/plan.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::layer {

/// The part of a layer that knows its mesh: where weights and tokens go, and how results return.
class MeshPlan {
 public:
  MeshPlan(const LayerSpec& spec, const ProcessMesh& mesh, const std::string& plan,
           const Machine& machine);

  [[nodiscard]] const ProcessMesh& mesh() const { return mesh_; }
  [[nodiscard]] const Roles& roles() const { return roles_; }

  /// `spec` with its experts as DistTensors. All weights are read, to compare them with the other
  /// ranks', but only this rank's pieces are kept.
  [[nodiscard]] LayerSpec place_share(LayerSpec spec, const LoadOptions& options);
  /// That layer, after with_copies().
  [[nodiscard]] const LayerSpec& spec() const { return spec_; }

  /// Plain `rows` [T, H] in the plan's placements.
  [[nodiscard]] DistTensor shard_tokens(const Tensor& rows) const;

  /// Runs `block` on `rows` [T, H] in the plan's placements. The result has no Partial terms, and
  /// lies as `rows` does: plain, or in the same placements.
  Tensor run(const Tensor& rows, const std::function<Tensor(const Tensor&)>& block) const;

 private:
  [[nodiscard]] Placements token_placements(const Placements& given) const;

  ProcessMesh mesh_;
  Roles roles_;
  bool follows_tokens_;
  LayerSpec spec_;
};

/// Reads all of a layer's weights, and leaves none of their pages resident.
uint64_t fingerprint_weights(const LayerSpec& spec);

/// `spec` with its plain weights as replicated DistTensors, which ops need not read and compare at
/// each call. Ranks compare `fingerprint` instead.
LayerSpec with_copies(LayerSpec spec, const ProcessMesh& mesh, uint64_t fingerprint);

/// `y` in the placements of `x`, with any terms added up.
DistTensor finished_like(const DistTensor& y, const DistTensor& x);

}  // namespace moemesh::layer
