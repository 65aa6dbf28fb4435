// What the toolkit does between an aclnn call and its kernel, with the definitions of op_host/.
#pragma once

#include <variant>

#include "emulator/kernels.h"
#include "emulator/launch.h"
#include "host/array.h"

namespace ascend_sim {

// An operator's inputs, attributes and outputs, in that order.
using Argument = std::variant<moe_ascend::Array, int64_t, bool, double, moe_ascend::Shape>;

struct PreparedCall {
  Kernel kernel;
  std::vector<TensorArgument> tensors;  // with a null address where one is left out
  std::vector<uint8_t> tiling;
  uint32_t block_dim;
  size_t system_bytes;     // the start of the workspace, which kernels must not touch
  size_t workspace_bytes;  // all of it
};

// Checks the arguments against the definition, and runs its inference and its tiling. Throws
// std::invalid_argument.
PreparedCall prepare(const Soc& soc, const std::string& op, const std::vector<Argument>& arguments);

// Without a workspace, it makes its own.
Report execute(const Soc& soc, const PreparedCall& call, void* workspace,
               const LaunchOptions& options);

}  // namespace ascend_sim
