#include "cpu/ops/pieces.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "cpu/thread_pool.h"

namespace moemesh::cpu {
namespace {

// Three float32 operands of this many values stay in a core's L2 cache.
constexpr int64_t kValuesPerPiece = 16384;

bool holds_dense_floats(const Tensor& tensor) {
  return tensor.dtype() == DType::Float32 && tensor.is_contiguous() &&
         reinterpret_cast<uintptr_t>(tensor.bytes()) % alignof(float) == 0;
}

}  // namespace

void for_each_piece(const Shape& shape, int free_dims,
                    const std::function<void(const Piece&)>& body) {
  const int64_t wanted = ceil_div(checked_numel(shape), kValuesPerPiece);
  if (wanted <= 1 || free_dims == 0) return body({});
  // An outer dim gives the longest runs of memory; the largest serves if none has enough to cut.
  const auto free_end = shape.begin() + free_dims;
  auto size = std::find_if(shape.begin(), free_end, [&](int64_t n) { return n >= wanted; });
  if (size == free_end) size = std::max_element(shape.begin(), free_end);
  const int64_t step = ceil_div(*size, wanted);
  parallel_for(ceil_div(*size, step), [&](int64_t index) {
    const int64_t begin = index * step;
    body({static_cast<int>(size - shape.begin()), begin, std::min(begin + step, *size)});
  });
}

Tensor as_floats(const Tensor& tensor) {
  if (holds_dense_floats(tensor)) return tensor;
  Tensor floats = Tensor::empty(tensor.shape(), DType::Float32);
  floats.copy_from(tensor);
  return floats;
}

void write_floats(const Tensor& out, const std::function<void(float*)>& fill) {
  if (holds_dense_floats(out)) return fill(out.data<float>());
  const Tensor floats = Tensor::empty(out.shape(), DType::Float32);
  fill(floats.data<float>());
  out.copy_from(floats);
}

Tensor permuted(Tensor tensor, const std::vector<int64_t>& order) {
  const int ndim = tensor.ndim();
  std::vector<int64_t> held(order.size());
  std::iota(held.begin(), held.end(), 0);
  for (int dim = 0; dim < ndim; ++dim) {
    const auto place = std::find(held.begin(), held.end(), (order[dim] + ndim) % ndim);
    tensor = tensor.swap_dims(dim, static_cast<int>(place - held.begin()));
    std::swap(held[dim], *place);
  }
  return tensor;
}

}  // namespace moemesh::cpu
