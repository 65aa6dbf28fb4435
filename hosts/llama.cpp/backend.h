// The ggml back end: one for each llama.cpp context. It runs the splits that the scheduler gives
// it.
#pragma once

#include <ggml-backend.h>

namespace moemesh::llama {

/// Null on failure.
ggml_backend_t create_backend();

/// Hosts call it before each graph.
void set_threads(ggml_backend_t backend, int threads);

}  // namespace moemesh::llama
