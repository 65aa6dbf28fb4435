// The kernels that change how weights are stored. They are registered as the ops' kernels are.
#pragma once

#include <functional>
#include <string>

#include "core/registry.h"
#include "moemesh/weights.h"

namespace moemesh::kernel {

using OnRead = std::function<void(const Tensor& piece)>;

template <class... Args>
struct WeightKernel {
  using Plan = void (*)();
  using Run = void (*)(Args...);
  using Decline = std::string (*)();
};

// Each takes checked weights of two or more dims, and a result of their shape. Separate scales stay
// as they are in Pack and Unpack, and are not theirs to copy.
struct Pack : WeightKernel<const Tensor&, const Tensor&, const OnRead&> {};
struct Unpack : WeightKernel<const Tensor&, const Tensor&> {};
struct Dequantize : WeightKernel<const Tensor&, const Tensor&> {};
/// Registered for the formats that it can write, from plain floats.
struct Quantize : WeightKernel<const Tensor&, const Tensor&> {};

// These replace a layer's weights by copies on a device, in the dtype and the arrangement that its
// kernels read in place. The second argument is the layer's routed experts, as they are stored.
struct PlaceExperts : WeightKernel<ExpertWeights&, const ExpertWeights&, Device, const OnRead&> {};
struct PlaceMatrix : WeightKernel<Tensor&, const ExpertWeights&, Device> {};

/// The function of a kernel that `backend` is sure to have.
template <class Type>
typename Type::Run on(Backend backend, DType dtype = DType::Float32) {
  const KernelKey key{backend, Layout::Strided, dtype};
  const Kernel<Type>* found = find_kernel<Type>(key);
  if (found == nullptr) fail_without_kernel(key);
  return found->run;
}

}  // namespace moemesh::kernel
