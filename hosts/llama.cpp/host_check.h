// The interface of a ggml back end is private, and ggml itself compares only its version number.
#pragma once

#include <moemesh/export.h>

namespace moemesh::llama {

/// Throws unless the loaded ggml was built from the source that we were compiled against.
void check_host();

}  // namespace moemesh::llama

/// The same for the launcher, before it starts the program: what is wrong, or null.
extern "C" MOEMESH_API const char* moemesh_llama_mismatch();
