#pragma once

#include <vector>

#include "io/model_files.h"
#include "moemesh/layer_spec.h"

// The public functions of these names, for files that need not come from a path.
namespace moemesh::io {

std::vector<int> moe_layers(const ModelFiles& model);
LayerSpec describe_layer(const ModelFiles& model, int layer);

}  // namespace moemesh::io
