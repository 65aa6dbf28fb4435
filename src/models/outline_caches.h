// What llama.cpp keeps for a conversation, by a GGUF file's headers.
#pragma once

#include "io/model_files.h"
#include "moemesh/model_outline.h"

namespace moemesh::io {

/// Adds the caches and the recurrent state of that layer.
void outline_gguf_caches(const ModelFiles& model, int layer, ModelOutline& outline);

}  // namespace moemesh::io
