#include "ascend/weight_layout.h"

#include <algorithm>

#include "ascend/devices.h"
#include "ascend/operands.h"
#include "core/check.h"
#include "core/memory.h"
#include "core/weight_kernels.h"

namespace moemesh::ascend {
namespace {

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.is_list() || a.bytes() != b.bytes()) return false;
  for (int dim = 0; dim < a.ndim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

Tensor floats_on_host(const Tensor& weight) {
  const Tensor host = weight.to(Device{});
  return host.storage().is_plain() ? host : dequantize(host);
}

/// Views of one [E, 3I, H] array, or of [E, 2I, H] without a gate.
ExpertWeights split(const Tensor& fused, bool has_gate) {
  if (has_gate) return split_expert_weights(fused);
  const int64_t width = fused.size(1) / 2;
  return {{}, fused.slice(1, 0, width), fused.slice(1, width, 2 * width).swap_dims(1, 2)};
}

/// Fills such an array an expert at a time. `on_staged` sees each one's rows before they go.
template <class OnStaged>
Tensor fuse(const ExpertWeights& source, DType dtype, Device device, OnStaged on_staged) {
  const Dims& up = source.up.dims();
  const bool has_gate = source.gate.defined();
  Tensor fused = Tensor::empty({up[0], (has_gate ? 3 : 2) * up[1], up[2]}, dtype, device);
  const Tensor staged = Tensor::empty({1, fused.size(1), fused.size(2)}, dtype);
  const ExpertWeights stage = split(staged, has_gate);
  for (int64_t expert = 0; expert < fused.size(0); ++expert) {
    for (const auto matrix : {&ExpertWeights::gate, &ExpertWeights::up, &ExpertWeights::down}) {
      if (!(source.*matrix).defined()) continue;
      (stage.*matrix).select(0, 0).copy_from(floats_on_host((source.*matrix).select(0, expert)));
    }
    on_staged(expert, staged);
    overwrite(fused.slice(0, expert, expert + 1), staged);
  }
  return fused;
}

/// The Cube multiplies 16-bit floats.
DType dtype_on_device(DType stored) {
  return stored == DType::BFloat16 ? DType::BFloat16 : DType::Float16;
}

void require_finite_float16(const Tensor& staged) {
  const auto* values = staged.data<uint16_t>();
  const auto is_infinite = [](uint16_t half) { return (half & 0x7fff) == 0x7c00; };
  if (std::any_of(values, values + staged.numel(), is_infinite)) {
    fail("MoeLayer: an expert weight does not fit float16; save the model in bfloat16");
  }
}

void place_experts(ExpertWeights& experts, DType stored, Device device,
                   const kernel::OnRead& on_read) {
  const auto check_and_report = [&](int64_t expert, const Tensor& staged) {
    if (staged.dtype() == DType::Float16) require_finite_float16(staged);
    for (const Tensor* matrix : {&experts.gate, &experts.up, &experts.down}) {
      if (matrix->defined()) on_read(matrix->select(0, expert));
    }
  };
  experts = split(fuse(experts, dtype_on_device(stored), device, check_and_report),
                  experts.gate.defined());
}

void place_matrix(Tensor& matrix, DType stored, Device device) {
  matrix = floats_on_host(matrix).to(dtype_on_device(stored)).to(device);
}

[[maybe_unused]] const bool kPlacingRegistered = [] {
  for (const Backend backend : backends()) {
    const RegisterKernel<kernel::PlaceExperts> experts({.backend = backend, .run = place_experts});
    const RegisterKernel<kernel::PlaceMatrix> matrix({.backend = backend, .run = place_matrix});
  }
  return true;
}();

}  // namespace

Tensor fused_experts(const ExpertWeights& experts) {
  const auto& [gate, up, down] = experts;
  if (!gate.is_list() && is_aligned(gate)) {
    Tensor whole = Tensor::view(gate.bytes(), {up.size(0), 3 * up.size(1), up.size(2)}, up.dtype(),
                                {}, gate.owner(), up.device());
    const ExpertWeights parts = split_expert_weights(whole);
    if (is_same_view(gate, parts.gate) && is_same_view(up, parts.up) &&
        is_same_view(down, parts.down)) {
      return whole;
    }
  }
  return fuse(experts, up.dtype(), up.device(), [](int64_t, const Tensor&) {});
}

}  // namespace moemesh::ascend
