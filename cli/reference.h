#pragma once

#include <moemesh/layer.h>

#include <vector>

namespace moemesh::cli {

/// The layer's result for x [T, H], by plain loops in float64. Of the library it uses only
/// dequantize() and conversions between dtypes.
///
/// `tie_ids` [T, K] are the experts that the library chose. They win where their scores lie closer
/// to a rival's than float32 can tell, since either answer is then right.
std::vector<double> reference_layer(const LayerSpec& spec, const Tensor& x, const Tensor& tie_ids);

}  // namespace moemesh::cli
