// Where weights live, and when they are packed.
//
// llama.cpp uses a device's one buffer type for weights and for activations. Ours therefore calls
// itself host memory, so that no activation is ever copied, and hands out buffers of three types:
//
//   CPU             activations, and whatever is not packed
//   moemesh_mapped  a mapped file. Packing a tensor releases its pages, but they can still be read
//   moemesh_packed  weights that are copied in. Only their packed form exists, here or on several
//                   ranks, so it is no host memory, and ggml reaches it through set_tensor and
//                   get_tensor
#pragma once

#include <ggml-backend.h>

#include "weights.h"

namespace moemesh::llama {

ggml_backend_buffer_type_t default_buffer_type();

ggml_backend_buffer_t buffer_from_host_memory(void* memory, size_t bytes);

bool is_own(ggml_backend_buffer_type_t type);

/// Whether `auto` has left a tensor in its file because memory was short.
bool has_lacked_room();

/// Null for a tensor that is read in place.
const Packed* packed_form(const ggml_tensor& tensor);

}  // namespace moemesh::llama
