// Stands in for torch_npu: the binding then takes CPU tensors, and launches on the emulator.
#pragma once

#include <ATen/core/Tensor.h>

#include "emulator/framework.h"
#include "torch_npu/csrc/core/npu/NPUFormat.h"

namespace npu_stand_in {

inline ascend_sim::Argument argument_of(const at::Tensor& tensor) {
  using moe_ascend::Type;
  if (!tensor.defined()) return moe_ascend::Array();
  TORCH_CHECK(tensor.is_contiguous() && at_npu::native::get_npu_format(tensor) == ACL_FORMAT_ND,
              "the operators take dense tensors in the format ND");
  const std::map<at::ScalarType, Type> types = {
      {at::kHalf, Type::kFloat16}, {at::kBFloat16, Type::kBfloat16}, {at::kFloat, Type::kFloat32},
      {at::kByte, Type::kUint8},   {at::kChar, Type::kInt8},         {at::kInt, Type::kInt32},
      {at::kLong, Type::kInt64}};
  return moe_ascend::Array{tensor.data_ptr(), types.at(tensor.scalar_type()), tensor.sizes().vec()};
}

inline ascend_sim::Argument argument_of(at::IntArrayRef list) { return list.vec(); }

template <typename Number>
ascend_sim::Argument argument_of(Number value) {
  return value;
}

template <typename... Arguments>
void launch(const std::string& function, const Arguments&... arguments) {
  const ascend_sim::Soc soc = ascend_sim::find_soc("910B1");
  const std::string op = function.substr(std::string("aclnn").size());
  execute(soc, prepare(soc, op, {argument_of(arguments)...}), nullptr, {});
}

}  // namespace npu_stand_in

#define EXEC_NPU_CMD_EXT(function, ...) npu_stand_in::launch(#function, __VA_ARGS__)
#define PrivateUse1 CPU
