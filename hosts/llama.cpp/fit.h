// llama.cpp's --fit adds up the sizes of buffers that it has not allocated, and compares them with
// the machine's memory. Under ranks, it is told each rank's share instead.
#pragma once

#include "library.h"

namespace moemesh::llama {

/// The nodes that the scheduler asks about tell how many heads each cache has.
void note_heads(const Tensor& node);

/// Of the `bytes` that a context's tensors would take in such a buffer.
size_t share_of_buffer(ggml::Context* tensors, ggml::BufferType* type, size_t bytes);

/// What the shares that this thread has asked about may be compared with, on a machine of `total`.
size_t memory_for_shares(size_t total);

}  // namespace moemesh::llama
