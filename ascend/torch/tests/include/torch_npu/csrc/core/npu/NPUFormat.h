// Stands in for torch_npu: a CPU tensor is always in the format ND.
#pragma once

#include <ATen/core/Tensor.h>

enum { ACL_FORMAT_ND = 2, ACL_FORMAT_FRACTAL_NZ = 29 };

namespace at_npu::native {

inline int64_t get_npu_format(const at::Tensor& /*tensor*/) { return ACL_FORMAT_ND; }

}  // namespace at_npu::native
