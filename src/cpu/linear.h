#pragma once

#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// out[M, N] = x[M, K] times the transpose of weight[N, K], summed in float32 or exact integers.
/// x and out are float tensors, weight has any weight format and layout, and all may have any
/// strides. The caller has checked the shapes.
void linear(const Tensor& x, const Tensor& weight, const Tensor& out);

}  // namespace moemesh::cpu
