// The kernels of op_kernel/, compiled for each of the Cube's types as the toolkit compiles them.
#pragma once

#include <vector>

#include "host/numbers.h"

namespace ascend_sim {

// Takes the addresses of the inputs, the outputs, the workspace and the tiling data.
using Kernel = void (*)(const std::vector<uint8_t*>& addresses);

struct CompiledKernel {
  const char* op;
  int typed_input;  // the one that must have `type`, or -1
  moe_ascend::Type type;
  Kernel kernel;
};

std::vector<CompiledKernel> compiled_kernels();

}  // namespace ascend_sim
