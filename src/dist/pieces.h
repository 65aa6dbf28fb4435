// Local work on the pieces of a tensor, in any format.
#pragma once

#include "moemesh/tensor.h"
#include "spmd/layout.h"

namespace moemesh::dist {

/// The view of `wanted` in `piece`, which holds `held`. Both count in the whole tensor's indices.
Tensor view_box(const Tensor& piece, const spmd::Box& held, const spmd::Box& wanted);

/// What a rank outside the mesh holds: no values, but the format of `model` with `dtype`.
Tensor stand_in(const Tensor& model, DType dtype);

/// `piece` on the host, in one run of bytes, and its scales in another.
Tensor contiguous_on_host(const Tensor& piece);

/// sum += term, for contiguous tensors of one dtype that is not a 16-bit float. Integers wrap.
void add_into(const Tensor& sum, const Tensor& term);

}  // namespace moemesh::dist
