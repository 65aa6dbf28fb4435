#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "dist/key.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::dist {

/// Where a value comes from: the ops, and the values of the arrays that went in. Ranks compare it
/// when they next meet, so that a disagreement in an op that sent nothing still ends in an error,
/// and not in a sum of terms that do not belong together.
struct Lineage {
  std::string_view last_op;  ///< A literal.
  uint64_t fingerprint = 0;

  void add(uint64_t source) { fingerprint = mix(fingerprint, source); }
};

struct KeptSum;

struct State {
  ProcessMesh mesh;
  Placements placements;
  std::optional<Shape> coordinate;  ///< None on a rank outside the mesh.
  Tensor local;                     ///< Outside the mesh, a stand-in that only has the format.
  Lineage lineage;
  bool own_scales = false;  ///< Pieces that lie under one scale may each have another value for it.
  mutable std::shared_ptr<const KeptSum> kept_sum{};  ///< make_tensor() drops it.
};

/// A distributed tensor of this global shape. Its layout and device are those of `state.local`.
Tensor make_tensor(const Dims& shape, DType dtype, State state);

/// `array` as replicated, unread. Ranks whose `lineage` differs throw when they next meet.
Tensor as_copies(const Tensor& array, const ProcessMesh& mesh, const Lineage& lineage);

/// Such copies in other placements. Nothing is sent.
DistTensor own_piece(const DistTensor& copies, const Placements& placements);

/// The state of a distributed `tensor`.
const State& state_of(const Tensor& tensor);

/// What ranks must agree on about a tensor, its placements aside.
Key& operator<<(Key& key, const Tensor& tensor);

/// Whether pieces that were packed or scaled on their own start inside the whole tensor's blocks.
/// They serve as they are, but only their values can be joined.
bool has_unaligned_pieces(const Tensor& tensor);

/// "float32 [4, 8] as [S(0), R] from matmul"
std::string describe_placed(const Tensor& tensor);

}  // namespace moemesh::dist
