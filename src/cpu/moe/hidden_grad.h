// The first half of an expert's backward pass, which the gradients of its input and of its
// matrices share.
#pragma once

#include "cpu/moe/experts_grad.h"
#include "cpu/moe/projections.h"

namespace moemesh::cpu {

/// Some columns of the experts' width, with a row for each slot and zeros past the width. The
/// gradients lack the slot's routing weight.
struct HiddenRows {
  Sums hidden;
  Sums hidden_grad;
  Sums gate_grad;  ///< of the product, before its scale; unset without a gate
  Sums up_grad;
};

class HiddenGrad {
 public:
  /// `call` must outlive this.
  HiddenGrad(const ExpertsGradCall& call, Arithmetic arithmetic);

  /// The columns of a task start at a multiple of this.
  [[nodiscard]] int unit() const { return transposed_row_unit(call_.down.storage()); }

  /// Computes the hidden rows again, and takes out_grad back through down and the activation.
  /// A slot's out_grad is the prepared row slot / `slots_per_grad`.
  HiddenRows compute(Scratch::Frame& frame, const ExpertSlots& batch, int64_t slots_per_grad,
                     Range cols) const;

  GateAndUp inward;
  PreparedRows out_grads;
  const Affine down;

 private:
  const ExpertsCall& call_;
  Gating gating_;
};

}  // namespace moemesh::cpu
