#pragma once

#include "moemesh/export.h"
#include "moemesh/mesh.h"
#include "moemesh/placement.h"
#include "moemesh/tensor.h"
#include "moemesh/weights.h"

namespace moemesh {

/// A tensor spread over a mesh. Its shape is the global one. Every op takes it as a Tensor and
/// then returns distributed results; all ranks of the mesh must make the same calls in one order.
class MOEMESH_API DistTensor : public Tensor {
 public:
  /// Throws unless `tensor` is distributed. Implicit, so that an op's result can be assigned.
  DistTensor(const Tensor& tensor);

  [[nodiscard]] const ProcessMesh& mesh() const;
  [[nodiscard]] const Placements& placements() const;
  [[nodiscard]] DimsMapping dims_mapping() const;

  /// This rank's piece, which may be empty; no tensor on a rank outside the mesh. The Partial
  /// terms of a float16 or bfloat16 tensor are float32.
  [[nodiscard]] Tensor local() const;

  /// The whole value, on every rank of the mesh; no tensor on the others.
  [[nodiscard]] Tensor full() const;

  /// Tensor's views, of each rank's piece. They send nothing, so a dim that is sharded cannot be
  /// cut or selected from.
  [[nodiscard]] DistTensor slice(int dim, int64_t begin, int64_t end, int64_t step = 1) const;
  [[nodiscard]] DistTensor select(int dim, int64_t index) const;
  [[nodiscard]] DistTensor swap_dims(int first, int second) const;
  [[nodiscard]] DistTensor unsqueeze(int dim) const;

  /// For the library's own use.
  [[nodiscard]] const dist::State& state() const;
};

/// Views this rank's piece of `array`, which must be the same on every rank. Ranks compare all of
/// it. One whose floats differ from the first rank's by rounding gets a copy of those.
MOEMESH_API DistTensor shard_tensor(const Tensor& array, const ProcessMesh& mesh,
                                    const Placements& placements);

/// Joins the ranks' pieces into one tensor of `shape`, without copying them. If any piece is not
/// what the placements give its rank, all ranks throw. Outside the mesh, only its dtype counts.
MOEMESH_API DistTensor from_local(const Tensor& piece, const ProcessMesh& mesh,
                                  const Placements& placements, const Shape& shape);

/// The same value in other placements.
MOEMESH_API DistTensor reshard(const DistTensor& tensor, const Placements& placements);

/// The same value on another mesh. The ranks of both meshes take part.
MOEMESH_API DistTensor reshard(const DistTensor& tensor, const Placements& placements,
                               const ProcessMesh& mesh);

/// These work on each rank's piece and keep the placements.
MOEMESH_API DistTensor pack(const DistTensor& weight, const PackOptions& options = {});
MOEMESH_API DistTensor dequantize(const DistTensor& weight);
MOEMESH_API DistTensor asarray(const DistTensor& array, Device device = {});

}  // namespace moemesh
