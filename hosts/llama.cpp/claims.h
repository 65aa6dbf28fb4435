// Which nodes we ask ggml's scheduler for.
#pragma once

#include <ggml.h>

namespace moemesh::llama {

/// Whether the library can compute this MUL_MAT or MUL_MAT_ID.
bool is_product(const ggml_tensor& node);

/// The device's supports_op: products with weights, and the nodes that may fuse with them.
bool claims(const ggml_tensor& node);

/// Whether some GPU takes large batches whose weights are in host memory. It can do so only while
/// the weights stay in llama.cpp's own buffers, and the node would go to the CPU otherwise.
bool is_beside_gpu();

}  // namespace moemesh::llama
