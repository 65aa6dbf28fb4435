// The kernels of op_kernel/, compiled for each combination of dtypes as the toolkit compiles them.
#pragma once

#include <vector>

#include "host/numbers.h"

namespace ascend_sim {

struct KernelVariant {
  using Address = uint8_t*;
  moe_ascend::Type x, weights, expert_out, y;
  void (*routing)(Address, Address, Address, Address, Address, Address);
  void (*expert_ffn)(Address, Address, Address, Address, Address, Address, Address);
  void (*combine)(Address, Address, Address, Address, Address, Address);
};

std::vector<KernelVariant> kernel_variants();

}  // namespace ascend_sim
