#include "cpu/moe/hidden_grad.h"

#include <algorithm>

#include "cpu/gemm/selection.h"
#include "cpu/gemm/tasks.h"

namespace moemesh::cpu {

HiddenGrad::HiddenGrad(const ExpertsGradCall& call, Arithmetic arithmetic)
    : inward(call.forward, arithmetic),
      out_grads(
          select_transposed_gemm(call.forward.down.storage(), call.out_grad.dtype(), arithmetic),
          call.out_grad.size(-1), arithmetic),
      down(call.forward.options.down_scale, call.forward.options.down_bias),
      call_(call.forward),
      gating_(gating_of(call.forward.options)) {}

HiddenRows HiddenGrad::compute(Scratch::Frame& frame, const ExpertSlots& batch,
                               int64_t slots_per_grad, Range cols) const {
  const int64_t count = std::ssize(batch.slots);
  const Sums projected = inward.project(frame, batch, cols);
  const Sums hidden{take_task_sums(frame, count * projected.stride), projected.stride};
  const HiddenRows rows{hidden, hidden.from_column(cols.size()), projected,
                        projected.from_column(cols.size())};
  out_grads.multiply_by(
      frame.scratch(), Matrix(call_.down, batch.expert).transposed(), cols, count,
      [&](int64_t index) { return batch.slots[index] / slots_per_grad; }, rows.hidden_grad,
      down.factors(frame, batch.expert, count));

  const int64_t real_cols = std::min(cols.end, call_.up.size(1)) - cols.begin;
  for (int64_t index = 0; index < count; ++index) {
    float* gate = call_.gate.defined() ? rows.gate_grad.row(index) : nullptr;
    float* up = rows.up_grad.row(index);
    row_kernels().activate_grad(gating_, gate, up, rows.hidden_grad.row(index), cols.size(),
                                hidden.row(index));
    const auto rescale = [&](const Affine& affine, float* values) {
      if (!affine.scale.present()) return;
      row_kernels().scale(affine.scale_of(batch.expert), cols.size(), values);
    };
    rescale(inward.gate, gate);
    rescale(inward.up, up);
    for (const Sums& part : {hidden, rows.hidden_grad, rows.gate_grad, rows.up_grad}) {
      std::fill(part.row(index) + real_cols, part.row(index) + cols.size(), 0.0F);
    }
  }
  return rows;
}

}  // namespace moemesh::cpu
