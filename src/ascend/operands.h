// Brings tensors that are on a device into the form that its operators take. One that already has
// that form is used in place; any other makes a round trip through the host.
#pragma once

#include "host/device.h"
#include "moemesh/tensor.h"

namespace moemesh::ascend {

/// Row-major, aligned and of this dtype.
Tensor dense(const Tensor& tensor, DType dtype);

/// Whether converting to `dtype` would turn a finite value into infinity. A tensor without data,
/// such as the outline of a shard, passes.
bool overflows(const Tensor& tensor, DType dtype);

/// dense(), for the tokens. Throws if they overflow.
Tensor dense_tokens(const Tensor& x, DType dtype);

/// Dense int32. A kernel cannot raise an error, so the host checks each id against -1 and
/// `experts`.
Tensor checked_ids(const Tensor& ids, int64_t experts);

/// One [E, 3I, H] array: the one that the three are views of, or a new one.
Tensor fused_experts(const Tensor& gate, const Tensor& up, const Tensor& down);

/// Overwrites a dense tensor on a device with values from anywhere, converting them.
void overwrite(const Tensor& target, const Tensor& values);

moe_ascend::Array array_of(const Tensor& dense_tensor);

}  // namespace moemesh::ascend
