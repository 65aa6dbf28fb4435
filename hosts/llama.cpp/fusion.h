// Finds the nodes that llama.cpp's build_moe_ffn emits, and that one call of the library can
// replace.
#pragma once

#include "steps.h"

namespace moemesh::llama {

/// The longest expert layer, or part of one, that ends at this node.
std::optional<Step> match_experts(const Nodes& nodes, int last_node);

}  // namespace moemesh::llama
