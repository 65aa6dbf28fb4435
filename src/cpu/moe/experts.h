#pragma once

#include <functional>

#include "moemesh/op_options.h"
#include "moemesh/tensor.h"
#include "workers/kernels.h"

namespace moemesh::cpu {

struct ExpertsCall {
  Tensor x;
  Tensor ids;
  Tensor gate;
  Tensor up;
  Tensor down;
  ExpertOptions options;
  Tensor input_weights;  ///< [T, K] factors for the experts' inputs, or no tensor
};

/// Takes a token's K expert outputs: rows of padded(H) floats, or null for a skipped slot.
using TokenSink = std::function<void(Scratch& scratch, int64_t token, const float* const* outputs)>;

/// Runs every slot through its expert. `sink` is called once for each token, on many threads.
void plan_experts(Plan& plan, const ExpertsCall& call, TokenSink sink);

}  // namespace moemesh::cpu
