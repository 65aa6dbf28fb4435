// The test runtime's stand-in for aclnn's header of this name.
#pragma once

#include "acl/acl.h"

struct aclTensor;
struct aclTensorList;
struct aclIntArray;
struct aclOpExecutor;
using aclnnStatus = int32_t;

ACL_API aclTensor* aclCreateTensor(const int64_t* dims, uint64_t rank, aclDataType type,
                                   const int64_t* strides, int64_t offset, aclFormat format,
                                   const int64_t* storage_dims, uint64_t storage_rank, void* data);
ACL_API aclnnStatus aclDestroyTensor(const aclTensor* tensor);
ACL_API aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t count);
ACL_API aclnnStatus aclDestroyTensorList(const aclTensorList* list);
ACL_API aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count);
ACL_API aclnnStatus aclDestroyIntArray(const aclIntArray* list);
ACL_API aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor);
ACL_API aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);
