#include "ascend/operands.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/formats.h"

namespace moemesh::ascend {
namespace {

bool is_dense(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype && !tensor.is_list() && tensor.is_contiguous() &&
         is_aligned(tensor);
}

Tensor host_copy(const Tensor& tensor, DType dtype) {
  Tensor copy = Tensor::empty(tensor.shape(), dtype);
  copy.copy_from(tensor.to(Device{}));
  return copy;
}

}  // namespace

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.bytes()) % format_of(tensor.dtype()).block_bytes == 0;
}

Tensor dense(const Tensor& tensor, DType dtype) {
  return is_dense(tensor, dtype) ? tensor : host_copy(tensor, dtype).to(tensor.device());
}

bool overflows(const Tensor& tensor, DType dtype) {
  constexpr float kRoundsToInfinity = 65520;
  if (dtype != DType::Float16 || tensor.dtype() == dtype) return false;
  const Tensor values = host_copy(tensor, DType::Float32);
  return std::any_of(values.data<float>(), values.data<float>() + values.numel(), [](float value) {
    return std::isfinite(value) && std::fabs(value) >= kRoundsToInfinity;
  });
}

Tensor dense_tokens(const Tensor& x, DType dtype) {
  if (overflows(x, dtype)) {
    fail("x must fit float16, the dtype of the weights on {}; use bfloat16 weights",
         device_name(x.device()));
  }
  return dense(x, dtype);
}

Tensor checked_ids(const Tensor& ids, int64_t experts) {
  const Tensor wide = host_copy(ids, DType::Int64);
  auto* id = wide.data<int64_t>();
  for (int64_t slot = 0, count = wide.numel(); slot < count; ++slot) {
    if (id[slot] < -1 || id[slot] >= experts) {
      fail("ids[{}, {}] must be -1 or {}; got {}", slot / ids.size(1), slot % ids.size(1),
           experts == INT64_MAX ? "an expert's id" : fmt::format("in 0..{}", experts - 1),
           id[slot]);
    }
    id[slot] = std::min<int64_t>(id[slot], INT32_MAX);
  }
  return is_dense(ids, DType::Int32) ? ids : wide.to(DType::Int32).to(ids.device());
}

moe_ascend::Array array_of(const Tensor& dense_tensor) {
  using moe_ascend::Type;
  const DType dtype = dense_tensor.dtype();
  const Type type = dtype == DType::Float16    ? Type::kFloat16
                    : dtype == DType::BFloat16 ? Type::kBfloat16
                    : dtype == DType::Float32  ? Type::kFloat32
                                               : Type::kInt32;
  return {dense_tensor.bytes(), type, dense_tensor.shape()};
}

}  // namespace moemesh::ascend
