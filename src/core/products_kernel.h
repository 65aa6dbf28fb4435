#pragma once

#include <span>
#include <string>

#include "core/registry.h"

namespace moemesh::kernel {

/// outs[i] = x times the transpose of the matrix weights[i], with the bits of matmul. No output is
/// empty, or overlaps anything. It is registered as the ops' kernels are.
struct Products {
  using Plan = void (*)(workers::Plan& plan, const Tensor& x, std::span<const Tensor> weights,
                        std::span<const Tensor> outs);
  using Run = void (*)();
  using Decline = std::string (*)();
};

}  // namespace moemesh::kernel
