// Nothing that could change a result is ignored: each tensor under a layer, and each key that may
// bear on it, is used, listed here as harmless, or refused by name.
#pragma once

#include "models/families.h"
#include "models/layer_tensors.h"

namespace moemesh::io {

/// Those of the quantization_config, or GGUF's.
void refuse_unknown_keys(const ModelFiles& model);

/// Once the layer has been read through `tensors`.
void refuse_unused_tensors(const ModelFiles& model, const Family& family,
                           const LayerTensors& tensors);

/// A tensor of the folder's adapter that changes the block; empty if there is none.
std::string adapter_tensor_in(const ModelFiles& model, const Family& family,
                              const LayerTensors& tensors);

}  // namespace moemesh::io
