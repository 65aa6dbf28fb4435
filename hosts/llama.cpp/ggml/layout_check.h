#pragma once

#include <cstdint>

namespace moemesh::llama::ggml {

/// Builds a few tensors, and throws unless each field is where abi.h has it.
void check_tensor_layout();

/// What check_tensor_layout() has found ggml to mark the nodes with that it is to compute. Before
/// January 2026 it computed all, and this is 0.
inline int32_t compute_flag = 0;

}  // namespace moemesh::llama::ggml
