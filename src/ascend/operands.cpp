#include "ascend/operands.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/formats.h"
#include "core/memory.h"
#include "moemesh/weights.h"

namespace moemesh::ascend {
namespace {

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.bytes()) % format_of(tensor.dtype()).block_bytes == 0;
}

bool is_dense(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype && !tensor.is_list() && tensor.is_contiguous() &&
         is_aligned(tensor);
}

Tensor host_copy(const Tensor& tensor, DType dtype) {
  Tensor copy = Tensor::empty(tensor.shape(), dtype);
  copy.copy_from(tensor.to(Device{}));
  return copy;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.is_list() || a.bytes() != b.bytes()) return false;
  for (int dim = 0; dim < a.ndim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

}  // namespace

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

Tensor fused_experts(const Tensor& gate, const Tensor& up, const Tensor& down) {
  const Shape shape{up.size(0), 3 * up.size(1), up.size(2)};
  if (!gate.is_list() && is_aligned(gate)) {
    Tensor whole = Tensor::view(gate.bytes(), shape, up.dtype(), {}, gate.owner(), up.device());
    const ExpertWeights parts = split_expert_weights(whole);
    if (is_same_view(gate, parts.gate) && is_same_view(up, parts.up) &&
        is_same_view(down, parts.down)) {
      return whole;
    }
  }
  Tensor fused = Tensor::empty(shape, up.dtype(), up.device());
  const Tensor staged = Tensor::empty({1, shape[1], shape[2]}, up.dtype());
  const ExpertWeights stage = split_expert_weights(staged);
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    stage.gate.select(0, 0).copy_from(gate.select(0, expert).to(Device{}));
    stage.up.select(0, 0).copy_from(up.select(0, expert).to(Device{}));
    stage.down.select(0, 0).copy_from(down.select(0, expert).to(Device{}));
    overwrite(fused.slice(0, expert, expert + 1), staged);
  }
  return fused;
}

void overwrite(const Tensor& target, const Tensor& values) {
  const Tensor host = values.to(Device{}).to(target.dtype()).contiguous();
  device_memory(target.device().backend)
      .upload(target.device().index, target.bytes(), host.bytes(), target.nbytes());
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
