#pragma once

#include "matchers.h"

namespace moemesh::llama {

/// weights @ x * scale + bias, for the chosen experts.
struct Projection {
  Tensor* weights = nullptr;
  Tensor* scale = nullptr;
  Tensor* bias = nullptr;
  /// Gate and up may be halves of the same tensors.
  int64_t first_row = 0;
  int64_t rows = 0;
};

struct ExpertLayer {
  Tensor* x = nullptr;
  Tensor* ids = nullptr;
  /// Null if the result is each expert's output, which later nodes weight and sum.
  Tensor* routing_weights = nullptr;
  bool weights_input = false;

  /// `gate` has no weights if the activation has no gate.
  Projection gate, up, down;
  int64_t activation = MOEMESH_ACTIVATION_SILU;
  double alpha = 1;
  double clamp = INFINITY;
  double up_offset = 0;
};

Step step_of_layer(const ExpertLayer& layer, const Tensor& result);

/// The weighted sum of each token's expert outputs.
Step step_of_sum(const Tensor& slots, const Tensor& routing_weights, const Tensor& result);

}  // namespace moemesh::llama
