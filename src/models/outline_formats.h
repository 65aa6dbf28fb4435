// The formats that a model's matrices would have, and outlines of them.
#pragma once

#include "moemesh/model_outline.h"

namespace moemesh::io {

enum class MatrixKind : uint8_t { Expert, Router, Head, Other };

/// A matrix or a stack without data, as llama-quantize would store it when asked for `format`.
Tensor outline_in(DType format, MatrixKind kind, const Dims& shape);

void add_weights(ModelOutline::Weights& weights, const Tensor& outline);

}  // namespace moemesh::io
