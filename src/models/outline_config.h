#pragma once

#include "io/model_files.h"
#include "models/outline_formats.h"

namespace moemesh::io {

/// From the model's config.json alone. Norms, biases and vision towers are left out.
ModelOutline outline_from_config(const ModelFiles& model, const Quantisation& format);

}  // namespace moemesh::io
