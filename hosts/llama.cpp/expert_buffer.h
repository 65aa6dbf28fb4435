// A type of buffer that hands a model's experts to the ranks as they are loaded, so that rank 0
// never needs room for them all.
#pragma once

#include "library.h"

namespace moemesh::llama {

/// Null without ranks.
ggml::BufferType* ranks_type();

/// llama.cpp asks for each weight whether that type could hold it, with a node that would read it.
/// Those questions are all that tells of the model before it is loaded.
bool belongs_on_ranks(const Tensor& node, const Tensor& weights);

}  // namespace moemesh::llama
