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

/// Takes some columns of a token's K expert outputs. Each is padded(cols.size()) floats, or null
/// for a skipped slot.
using TokenSink =
    std::function<void(Scratch& scratch, int64_t token, Range cols, const float* const* outputs)>;

/// Runs every slot through its expert. `sink` gets each value once, on many threads.
void plan_experts(Plan& plan, const ExpertsCall& call, TokenSink sink);

}  // namespace moemesh::cpu
