// The three ways in which safetensors hold 4-bit integers in 32-bit words. The codes stay in the
// file; zero points and groups, which are small, are copied.
#pragma once

#include "models/weight_pieces.h"

namespace moemesh::io {

/// compressed-tensors' "pack-quantized".
Tensor view_packed_int4(const ModelFiles& model, const WeightPieces& pieces);

/// GPTQ and AWQ, whose tensors have the same names and are [in, out].
Tensor view_qweight(const ModelFiles& model, const WeightPieces& pieces);

}  // namespace moemesh::io
