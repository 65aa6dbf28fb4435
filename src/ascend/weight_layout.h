// How the Ascend operators want their weights. A layer's get there through the registry.
#pragma once

#include "moemesh/weights.h"

namespace moemesh::ascend {

/// One [E, 3I, H] array: the one that the three are views of, or a new one on their device.
Tensor fused_experts(const ExpertWeights& experts);

}  // namespace moemesh::ascend
