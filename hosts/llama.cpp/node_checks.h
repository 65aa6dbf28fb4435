// Before we first take a kind of node, the host's own kernel computes a small copy of that node.
#pragma once

#include "node_kinds.h"

namespace moemesh::llama {

/// The first call for a kind settles trust_in(), and says so if the host differs.
bool passes_check(const Tensor& node, const ggml::Compute& compute);

}  // namespace moemesh::llama
