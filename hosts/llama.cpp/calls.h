// The library's ops on ggml's tensors. Each reads and writes ggml's own memory.
#pragma once

#include "fusion.h"

namespace moemesh::llama {

/// `node` is a MUL_MAT, and is_product().
void run_dense_product(moemesh_context* context, const ggml_tensor& node);

/// `node` is a MUL_MAT_ID, and is_product().
void run_expert_product(moemesh_context* context, const ggml_tensor& node);

void run_expert_layer(moemesh_context* context, const ExpertLayer& layer,
                      const ggml_tensor& result);

}  // namespace moemesh::llama
