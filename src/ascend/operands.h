// Brings tensors that are on a device into the form that its operators take. Floats change their
// dtype there. Anything that needs another arrangement makes a round trip through the host.
#pragma once

#include <utility>

#include "ascend/devices.h"

namespace moemesh::ascend {

/// One array, whose address and strides are whole elements, with no negative stride.
bool has_plain_strides(const Tensor& tensor);

/// Row-major, aligned and of this dtype. No tensor stays none.
Tensor dense(Queue& queue, const Tensor& tensor, DType dtype);

/// A matrix and true, or its transpose and false where that is the dense one.
std::pair<moe_ascend::Array, bool> dense_either_way(Queue& queue, const Tensor& matrix);

/// target = source + addend, for dense floats of one size. The last two are of one dtype.
void convert(Queue& queue, const Tensor& target, const Tensor& source, const Tensor& addend = {});

/// Whether converting to `dtype` would turn a finite value into infinity. A tensor without data,
/// such as the outline of a shard, passes, and so does any in a queued call.
bool overflows(const Tensor& tensor, DType dtype);

/// Throws if rounding expert weights to these dense float16 values has overflowed.
void require_finite_float16(const Tensor& rounded);

/// dense(), for the tokens. Throws if they overflow.
Tensor dense_tokens(Queue& queue, const Tensor& x, DType dtype);

/// A kernel cannot raise an error, so a blocking call checks each id on the host.
void check_ids(const Tensor& ids, int64_t experts);

moe_ascend::Array array_of(const Tensor& dense_tensor);

}  // namespace moemesh::ascend
