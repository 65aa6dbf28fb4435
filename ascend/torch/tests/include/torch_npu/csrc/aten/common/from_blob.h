// Stands in for torch_npu.
#pragma once

#include <ATen/ops/from_blob.h>

namespace at_npu::native {

using at::from_blob;

}  // namespace at_npu::native
