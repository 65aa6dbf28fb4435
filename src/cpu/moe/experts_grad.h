#pragma once

#include "cpu/moe/experts.h"

namespace moemesh::cpu {

struct ExpertsGradCall {
  ExpertsCall forward;
  const Tensor& output_weights;  ///< [T, K] factors for the experts' outputs, or no tensor
  const Tensor& out_grad;        ///< [T, H] of the slots' sum, or [T, K, H] of each slot

  /// Whichever routing weights there are.
  [[nodiscard]] const Tensor& weights() const {
    return output_weights.defined() ? output_weights : forward.input_weights;
  }
};

/// `weights_grad` is none where there are no routing weights.
void run_experts_grad(const ExpertsGradCall& call, const Tensor& x_grad,
                      const Tensor& weights_grad);

/// Any of the three may be none.
void run_experts_weight_grad(const ExpertsGradCall& call, const Tensor& gate_grad,
                             const Tensor& up_grad, const Tensor& down_grad);

}  // namespace moemesh::cpu
