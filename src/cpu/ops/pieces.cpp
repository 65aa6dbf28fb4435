#include "cpu/ops/pieces.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"

namespace moemesh::cpu {
namespace {

// Three float32 operands of this many values stay in a core's L2 cache.
constexpr int64_t kValuesPerPiece = 16384;

}  // namespace

bool holds_dense_floats(const Tensor& tensor) {
  return tensor.dtype() == DType::Float32 && tensor.is_contiguous() &&
         reinterpret_cast<uintptr_t>(tensor.bytes()) % alignof(float) == 0;
}

Piece first_piece(const Dims& shape, int free_dims) {
  const int64_t wanted = ceil_div(checked_numel(shape), kValuesPerPiece);
  if (wanted <= 1 || free_dims == 0) return {};
  // An outer dim gives the longest runs of memory; the largest serves if none has enough to cut.
  const auto* free_end = shape.begin() + free_dims;
  const auto* size = std::find_if(shape.begin(), free_end, [&](int64_t n) { return n >= wanted; });
  if (size == free_end) size = std::max_element(shape.begin(), free_end);
  return {static_cast<int>(size - shape.begin()), 0, ceil_div(*size, wanted)};
}

Tensor as_floats(Scratch::Frame& frame, const Tensor& tensor) {
  if (holds_dense_floats(tensor)) return tensor;
  Tensor floats = frame.tensor(tensor.shape(), DType::Float32);
  floats.copy_from(tensor);
  return floats;
}

Tensor permuted(Tensor tensor, const Dims& order) {
  const int ndim = tensor.ndim();
  Dims held = order;
  std::iota(held.begin(), held.end(), 0);
  for (int dim = 0; dim < ndim; ++dim) {
    auto* const place = std::find(held.begin(), held.end(), (order[dim] + ndim) % ndim);
    tensor = tensor.swap_dims(dim, static_cast<int>(place - held.begin()));
    std::swap(held[dim], *place);
  }
  return tensor;
}

}  // namespace moemesh::cpu
