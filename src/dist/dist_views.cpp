// The DistTensor methods that make a new view of each rank's piece.
#include "core/check.h"
#include "dist/state.h"

namespace moemesh {
namespace {

int dim_from_front(const Tensor& tensor, int dim) {
  static_cast<void>(tensor.size(dim));  // Throws if there is no such dim.
  return dim < 0 ? dim + tensor.ndim() : dim;
}

void require_unsharded(const DistTensor& tensor, int dim) {
  for (const Placement& placement : tensor.placements()) {
    if (!placement.splits(dim)) continue;
    fail("dim {} of {} is sharded, so it can only be taken whole; reshard it first", dim,
         dist::describe_placed(tensor));
  }
}

/// `view` serves the piece, and an outline of the whole so that all ranks find the same mistakes.
/// `moved` gives the new place of a sharded dim.
template <class View, class Moved>
DistTensor view_pieces(std::string_view op, const DistTensor& tensor, const Dims& arguments,
                       const View& view, const Moved& moved) {
  dist::State state = tensor.state();
  const Storage& storage = state.local.storage();
  const Tensor whole =
      view(Tensor::view(nullptr, tensor.shape(), storage.dtype, {}, {}, {}, storage.layout));
  if (state.coordinate) state.local = view(state.local);
  for (Placement& placement : state.placements) {
    if (placement.is_shard()) placement.dim = moved(placement.dim);
  }
  dist::Key key;
  key << op << arguments << state.lineage.fingerprint;
  state.lineage = {op, key.fingerprint()};
  return dist::make_tensor(whole.shape(), tensor.dtype(), std::move(state));
}

}  // namespace

DistTensor DistTensor::slice(int dim, int64_t begin, int64_t end, int64_t step) const {
  dim = dim_from_front(*this, dim);
  if (begin == 0 && end == size(dim) && step == 1) return *this;
  require_unsharded(*this, dim);
  return view_pieces(
      "slice", *this, {dim, begin, end, step},
      [&](const Tensor& piece) { return piece.slice(dim, begin, end, step); },
      [](int sharded) { return sharded; });
}

DistTensor DistTensor::select(int dim, int64_t index) const {
  dim = dim_from_front(*this, dim);
  require_unsharded(*this, dim);
  return view_pieces(
      "select", *this, {dim, index}, [&](const Tensor& piece) { return piece.select(dim, index); },
      [&](int sharded) { return sharded > dim ? sharded - 1 : sharded; });
}

DistTensor DistTensor::swap_dims(int first, int second) const {
  first = dim_from_front(*this, first);
  second = dim_from_front(*this, second);
  if (first == second) return *this;
  return view_pieces(
      "swap_dims", *this, {first, second},
      [&](const Tensor& piece) { return piece.swap_dims(first, second); },
      [&](int sharded) { return sharded == first    ? second
                                : sharded == second ? first
                                                    : sharded; });
}

DistTensor DistTensor::unsqueeze(int dim) const {
  const int place = dim < 0 ? dim + ndim() + 1 : dim;
  return view_pieces(
      "unsqueeze", *this, {place}, [&](const Tensor& piece) { return piece.unsqueeze(dim); },
      [&](int sharded) { return sharded >= place ? sharded + 1 : sharded; });
}

}  // namespace moemesh
