#pragma once

#include "cpu/moe/experts.h"

namespace moemesh::cpu {

struct ExpertsGradCall {
  ExpertsCall forward;
  Tensor output_weights;  ///< [T, K] factors for the experts' outputs, or no tensor
  Tensor out_grad;        ///< [T, H] of the slots' sum, or [T, K, H] of each slot

  /// Whichever routing weights there are.
  [[nodiscard]] const Tensor& weights() const {
    return output_weights.defined() ? output_weights : forward.input_weights;
  }
};

/// Either may be none.
void plan_experts_grad(Plan& plan, const ExpertsGradCall& call, const Tensor& x_grad,
                       const Tensor& weights_grad);

/// Any of the three may be none.
void plan_experts_weight_grad(Plan& plan, const ExpertsGradCall& call, const Tensor& gate_grad,
                              const Tensor& up_grad, const Tensor& down_grad);

}  // namespace moemesh::cpu
