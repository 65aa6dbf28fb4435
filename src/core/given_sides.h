#pragma once

#include "moemesh/weights.h"

namespace moemesh {

/// The second half of from_blocks(), for codes that are already a view in their format.
Tensor with_given_sides(const Tensor& codes, const FromBlocksOptions& options);

}  // namespace moemesh
