// Compiles hosts/llama.cpp against the user's ggml, once.
#pragma once

#include "host.h"

namespace moemesh::cli {

/// The path of libmoemesh.
fs::path own_library();

/// Beside libmoemesh: the back end's source, the C headers, and the library to preload.
fs::path backend_kit();

/// The compiled back end, from the user's cache. Any number of processes may ask at once.
fs::path compiled_backend(const GgmlSource& source);

}  // namespace moemesh::cli
