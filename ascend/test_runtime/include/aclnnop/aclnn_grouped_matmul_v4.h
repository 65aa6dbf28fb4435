// The test runtime's stand-in for the vendor's header of this name.
#pragma once

#include "aclnn/acl_meta.h"

enum GMMActType { GMM_ACT_TYPE_NONE };

ACL_API aclnnStatus aclnnGroupedMatmulV4GetWorkspaceSize(
    const aclTensorList* x, const aclTensorList* w, const aclTensorList* bias,
    const aclTensorList* column_scales, const aclTensorList* offsets,
    const aclTensorList* weight_scales, const aclTensorList* weight_offsets,
    const aclTensorList* row_scales, const aclTensor* groups, const aclTensorList* activation_input,
    const aclTensorList* activation_scales, const aclTensorList* activation_offsets, int64_t split,
    int64_t grouped_axis, int64_t groups_are_sizes, int64_t activation, aclTensorList* y,
    aclTensorList* before_activation, aclTensorList* y_scales, uint64_t* bytes,
    aclOpExecutor** executor);
ACL_API aclnnStatus aclnnGroupedMatmulV4(void* workspace, uint64_t bytes, aclOpExecutor* executor,
                                         aclrtStream stream);
