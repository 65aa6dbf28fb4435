#pragma once

#include "workers/kernels.h"

namespace moemesh::cpu {

/// out[..., M, N] = x[..., M, K] times the transpose of weight[..., N, K], or with `as_stored`
/// times weight[..., K, N], summed in float32 or exact integers. Leading dims broadcast to those of
/// out. x and out are float tensors of any strides. The caller has checked the shapes.
void plan_linear(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& out,
                 bool as_stored = false);

}  // namespace moemesh::cpu
