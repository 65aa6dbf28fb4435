// What a model's config.json says of its quantised weights, where their shapes cannot.
#pragma once

#include <optional>
#include <vector>

#include "io/model_files.h"

namespace moemesh::io {

/// Undefined for a model without one.
Config quantization_config(const ModelFiles& model);

/// Of FP8 and int8, for any of the modules. Shapes alone cannot tell them when the last is ragged.
std::vector<ScaleBlock> configured_tiles(const ModelFiles& model);

/// How many experts pruning has left in this layer, if the model is pruned.
std::optional<int64_t> retained_experts(const ModelFiles& model, int layer);

/// The columns that share a scale, for any of the modules.
std::vector<int64_t> configured_groups(const ModelFiles& model);

/// Throws unless compressed-tensors has a scheme of 4-bit integers that suits these pieces.
void require_int4_scheme(const ModelFiles& model, bool has_zero_points);

/// Throws for an order of AWQ's words other than "gemm".
void require_awq_gemm(const ModelFiles& model);

/// Whether GPTQ's zero points are stored less 1, as its first version does. Throws if nothing says.
bool gptq_lowers_zero_points(const ModelFiles& model);

/// Whether GPTQ was free to put any column into any group.
bool gptq_reorders(const ModelFiles& model);

}  // namespace moemesh::io
