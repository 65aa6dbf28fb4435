// An array as aclnn takes it.
#pragma once

#include <memory>
#include <stdexcept>

#include "acl/acl.h"
#include "aclnn/acl_meta.h"
#include "host/array.h"

namespace moe_ascend {

inline std::unique_ptr<const aclTensor, decltype(&aclDestroyTensor)> tensor_handle(
    const Array& array) {
  if (!array.defined()) return {nullptr, aclDestroyTensor};
  const Shape& dims = array.shape;
  Shape strides(dims.size(), 1);
  for (size_t i = dims.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * dims[i - 1];
  const aclTensor* tensor =
      aclCreateTensor(dims.data(), dims.size(), static_cast<aclDataType>(code_of(array.type)),
                      strides.data(), 0, ACL_FORMAT_ND, dims.data(), dims.size(), array.data);
  if (tensor == nullptr) throw std::runtime_error("aclCreateTensor failed");
  return {tensor, aclDestroyTensor};
}

}  // namespace moe_ascend
