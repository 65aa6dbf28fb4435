// What a model's config.json says of its quantised weights, where their shapes cannot.
#pragma once

#include <optional>

#include "io/model_files.h"

namespace moemesh::io {

/// Of FP8 and int8. Shapes alone cannot tell it when the last tile is ragged.
std::optional<ScaleBlock> configured_tile(const ModelFiles& model);

/// The columns that share a scale in int4. Single modules may have another number.
std::optional<int64_t> configured_group(const ModelFiles& model);

/// Throws unless compressed-tensors has a scheme of 4-bit integers that suits these pieces.
void require_int4_scheme(const ModelFiles& model, bool has_zero_points);

/// Throws for an order of AWQ's words other than "gemm".
void require_awq_gemm(const ModelFiles& model);

/// Whether GPTQ's zero points are stored less 1, as its first version does. Throws if nothing says.
bool gptq_lowers_zero_points(const ModelFiles& model);

/// Whether GPTQ was free to put any column into any group.
bool gptq_reorders(const ModelFiles& model);

}  // namespace moemesh::io
