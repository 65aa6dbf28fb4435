// Brings tensors that are on a device into the form that its operators take. One that already has
// that form is used in place; any other makes a round trip through the host.
#pragma once

#include "host/device.h"
#include "moemesh/tensor.h"

namespace moemesh::ascend {

bool is_aligned(const Tensor& tensor);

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

moe_ascend::Array array_of(const Tensor& dense_tensor);

}  // namespace moemesh::ascend
