#pragma once

#include "io/model_files.h"
#include "moemesh/model_outline.h"

namespace moemesh::io {

/// From the model's config.json alone. Norms, biases and vision towers are left out.
ModelOutline outline_from_config(const ModelFiles& model, DType format);

}  // namespace moemesh::io
