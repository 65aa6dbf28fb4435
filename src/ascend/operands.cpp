#include "ascend/operands.h"

#include <algorithm>
#include <cmath>

#include "ascend/stream_scope.h"
#include "core/check.h"
#include "core/formats.h"
#include "op_host/moe_limits.h"

namespace moemesh::ascend {
namespace {

Tensor host_copy(const Tensor& tensor, DType dtype) {
  Tensor copy = Tensor::empty(tensor.shape(), dtype);
  copy.copy_from(tensor.to(Device{}));
  return copy;
}

bool is_dense(const Tensor& tensor) { return has_plain_strides(tensor) && tensor.is_contiguous(); }

moe_ascend::Type type_of(DType dtype) {
  using moe_ascend::Type;
  switch (dtype) {
    case DType::Float16:
      return Type::kFloat16;
    case DType::BFloat16:
      return Type::kBfloat16;
    case DType::Float32:
      return Type::kFloat32;
    case DType::Int32:
      return Type::kInt32;
    case DType::Int64:
      return Type::kInt64;
    default:
      return Type::kInt8;
  }
}

}  // namespace

bool has_plain_strides(const Tensor& tensor) {
  if (tensor.is_list()) return false;
  const int64_t size = tensor.storage().cell_bytes();
  for (int dim = 0; dim < tensor.ndim(); ++dim) {
    const int64_t stride = tensor.stride(dim);
    if (tensor.size(dim) > 1 && (stride < 0 || stride % size != 0)) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.bytes()) % size == 0;
}

Tensor dense(Queue& queue, const Tensor& tensor, DType dtype) {
  if (!tensor.defined()) return {};
  if (!is_dense(tensor)) return queue.keep(host_copy(tensor, dtype).to(tensor.device()));
  if (tensor.dtype() == dtype) return tensor;
  Tensor converted = queue.scratch(tensor.shape(), dtype);
  convert(queue, converted, tensor);
  return converted;
}

std::pair<moe_ascend::Array, bool> dense_either_way(Queue& queue, const Tensor& matrix) {
  const bool as_given = matrix.is_list() || is_dense(matrix) || !is_dense(matrix.swap_dims(0, 1));
  return {array_of(dense(queue, as_given ? matrix : matrix.swap_dims(0, 1), matrix.dtype())),
          as_given};
}

void convert(Queue& queue, const Tensor& target, const Tensor& source, const Tensor& addend) {
  const int64_t total = source.numel();
  for (int64_t begin = 0; begin < total; begin += moe_ascend::kMaxCombineColumns) {
    const int64_t end = std::min(begin + moe_ascend::kMaxCombineColumns, total);
    const auto row = [&](const Tensor& all) {
      return all.reshaped({1, total}).slice(1, begin, end);
    };
    queue.launch(moe_ascend::CombineCall<>{array_of(row(source).unsqueeze(0)),
                                           {},
                                           {},
                                           array_of(addend.defined() ? row(addend) : addend),
                                           array_of(row(target))});
  }
}

bool overflows(const Tensor& tensor, DType dtype) {
  constexpr float kRoundsToInfinity = 65520;
  if (dtype != DType::Float16 || tensor.dtype() == dtype || is_queued()) return false;
  const Tensor values = host_copy(tensor, DType::Float32);
  return std::any_of(values.data<float>(), values.data<float>() + values.numel(), [](float value) {
    return std::isfinite(value) && std::fabs(value) >= kRoundsToInfinity;
  });
}

void require_finite_float16(const Tensor& rounded) {
  const auto* values = rounded.data<uint16_t>();
  const auto is_infinite = [](uint16_t half) { return (half & 0x7fff) == 0x7c00; };
  if (std::any_of(values, values + rounded.numel(), is_infinite)) {
    fail("an expert weight does not fit float16; save the model in bfloat16");
  }
}

Tensor dense_tokens(Queue& queue, const Tensor& x, DType dtype) {
  if (overflows(x, dtype)) {
    fail("x must fit float16, the dtype of the weights on {}; use bfloat16 weights",
         device_name(x.device()));
  }
  return dense(queue, x, dtype);
}

void check_ids(const Tensor& ids, int64_t experts) {
  if (is_queued()) return;
  const Tensor wide = host_copy(ids, DType::Int64);
  const auto* id = wide.data<int64_t>();
  for (int64_t slot = 0, count = wide.numel(); slot < count; ++slot) {
    if (id[slot] >= -1 && id[slot] < experts) continue;
    fail("ids[{}, {}] must be -1 or {}; got {}", slot / ids.size(1), slot % ids.size(1),
         experts == INT64_MAX ? "an expert's id" : fmt::format("in 0..{}", experts - 1), id[slot]);
  }
}

moe_ascend::Array array_of(const Tensor& dense_tensor) {
  if (!dense_tensor.defined()) return {};
  return {dense_tensor.bytes(), type_of(dense_tensor.dtype()), dense_tensor.shape()};
}

}  // namespace moemesh::ascend
