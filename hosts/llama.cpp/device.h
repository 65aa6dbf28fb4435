#pragma once

#include <ggml-backend.h>

namespace moemesh::llama {

/// The one device, an accelerator named "moemesh".
ggml_backend_dev_t device();

}  // namespace moemesh::llama
