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

  /// `spec` with its experts as DistTensors. Only this rank's pieces are read.
  [[nodiscard]] LayerSpec place_share(LayerSpec spec, const LoadOptions& options) const;

  /// Runs `block` on `rows` [T, H] in the plan's placements. The result has no Partial terms, and
  /// lies as `rows` does: plain, or in the same placements.
  Tensor run(const Tensor& rows, const std::function<Tensor(const Tensor&)>& block) const;

 private:
  [[nodiscard]] Placements token_placements(const Placements& given) const;

  ProcessMesh mesh_;
  Roles roles_;
  bool follows_tokens_;
};

/// `y` in the placements of `x`, with any terms added up.
DistTensor finished_like(const DistTensor& y, const DistTensor& x);

}  // namespace moemesh::layer
