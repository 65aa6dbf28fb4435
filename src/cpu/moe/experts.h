#pragma once

#include <functional>

#include "cpu/runtime/team.h"
#include "moemesh/op_options.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

struct ExpertsCall {
  const Tensor& x;
  const Tensor& ids;
  const Tensor& gate;
  const Tensor& up;
  const Tensor& down;
  const ExpertOptions& options;
  const Tensor& input_weights;  ///< [T, K] factors for the experts' inputs, or no tensor
};

/// Takes a token's K expert outputs: rows of padded(H) floats, or null for a skipped slot.
using TokenSink = std::function<void(Team& alone, int64_t token, const float* const* outputs)>;

/// Runs every slot through its expert. `sink` is called once for each token, on many threads.
void run_experts(const ExpertsCall& call, const TokenSink& sink);

}  // namespace moemesh::cpu
