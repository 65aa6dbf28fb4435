// How the Ascend operators want their weights. A layer's get there through the registry.
#pragma once

#include "ascend/devices.h"
#include "moemesh/weights.h"

namespace moemesh::ascend {

void register_placing(Backend backend);

/// Whether these are the Cube's int8 weights: with a float scale for each row.
bool is_int8_by_row(const Tensor& weight);

/// The same weights where the operator can read them as they lie, else row-major copies.
ExpertWeights readable_in_place(Queue& queue, const ExpertWeights& experts);

/// One of those with its bias and scale, as the operator takes them. Any may be none.
moe_ascend::ProjectionArrays<> projection(Queue& queue, const Tensor& matrices, const Tensor& bias,
                                          const Tensor& scale);
moe_ascend::ProjectionArrays<> projection_in_groups(Queue& queue, const Tensor& matrices,
                                                    const Tensor& bias, const Tensor& scale);

}  // namespace moemesh::ascend
