#pragma once

#include "calls.h"
#include "steps.h"

namespace moemesh::llama {

/// The library's calls that write the step's result into ggml's own memory.
void translate(const Step& step, Calls& calls);

}  // namespace moemesh::llama
