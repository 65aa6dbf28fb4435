// Rearranges weights whose scales lie apart. The codes are never copied.
#pragma once

#include "moemesh/tensor.h"

namespace moemesh::io {

/// The codes of FP8 or int8, as a plain array.
Tensor as_bytes(const Tensor& weight);

/// [E, in, out] as [E, out, in], for floats, FP8 and int8.
Tensor transpose_weight(const Tensor& weight);

/// The same values, with the scales repeated so that the rows can be cut at multiples of `rows`.
Tensor with_row_cuts_at(const Tensor& weight, int64_t rows);

}  // namespace moemesh::io
