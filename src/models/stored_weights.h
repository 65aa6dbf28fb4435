#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/model_files.h"

// Quantised safetensors spread a weight over several tensors. These functions go by the name that
// the weight would have unquantised, and put the pieces together without copying them.
namespace moemesh::io {

Tensor view_weight(const ModelFiles& model, const std::string& name);

std::vector<std::string> list_weights(const ModelFiles& model);

}  // namespace moemesh::io
