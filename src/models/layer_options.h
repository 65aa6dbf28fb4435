#pragma once

#include "io/model_files.h"
#include "models/families.h"
#include "models/layer_names.h"
#include "moemesh/layer_spec.h"

namespace moemesh::io {

/// Throws, with the list of families, if the model is of none.
const Family& family_of(const ModelFiles& model);

/// Sets what the family and the config decide: top_k, routing and the activation. The router must
/// be in place.
void read_layer_options(const ModelFiles& model, const Config& config, const Family& family,
                        const KeyNames& keys, LayerSpec& spec);

}  // namespace moemesh::io
