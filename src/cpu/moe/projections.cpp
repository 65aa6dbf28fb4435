#include "cpu/moe/projections.h"

#include <algorithm>
#include <limits>

#include "cpu/gemm/selection.h"
#include "cpu/gemm/tasks.h"

namespace moemesh::cpu {

Gating gating_of(const ExpertOptions& options) {
  Nonlinearity function = Nonlinearity::Silu;
  if (options.activation == Activation::GeluTanh) function = Nonlinearity::GeluTanh;
  if (options.activation == Activation::Relu2) function = Nonlinearity::SquaredRelu;
  if (options.activation == Activation::CappedSilu) function = Nonlinearity::CappedSilu;
  if (options.activation == Activation::Situ) function = Nonlinearity::Situ;
  return {
      .function = function,
      .alpha = static_cast<float>(options.alpha),
      .clamp = static_cast<float>(options.clamp.value_or(std::numeric_limits<float>::infinity())),
      .up_offset = static_cast<float>(options.up_offset)};
}

std::optional<Matrix> interleaved(const Matrix& gate, const Matrix& up) {
  if (gate.packed || up.packed || !is_float(gate.format) || gate.format != up.format ||
      gate.row_stride != up.row_stride || gate.col_stride != up.col_stride ||
      2 * (reinterpret_cast<intptr_t>(up.data) - reinterpret_cast<intptr_t>(gate.data)) !=
          gate.row_stride) {
    return std::nullopt;
  }
  Matrix both = gate;
  both.rows *= 2;
  both.row_stride /= 2;
  return both;
}

const float* Affine::factors(Scratch::Frame& frame, int64_t expert, int64_t count,
                             const float* weights) const {
  if (!scale.present()) return weights;
  auto* values = frame.take<float>(count);
  const float factor = scale_of(expert);
  for (int64_t index = 0; index < count; ++index) {
    values[index] = weights != nullptr ? factor * weights[index] : factor;
  }
  return values;
}

void Affine::add_bias(Scratch& scratch, int64_t expert, Range cols, int64_t count,
                      Sums sums) const {
  if (!bias.present()) return;
  Scratch::Frame frame(scratch);
  auto* row = frame.take<float>(cols.size());
  bias.read(expert, cols.begin, std::min(cols.end, bias.cols()) - cols.begin, row);
  for (int64_t index = 0; index < count; ++index) {
    row_kernels().add_scaled(row, 1.0F, cols.size(), sums.row(index));
  }
}

const float* weights_of_slots(Scratch::Frame& frame, const FloatRows& weights, int64_t first_token,
                              std::span<const int64_t> slots) {
  if (!weights.present()) return nullptr;
  auto* values = frame.take<float>(std::ssize(slots));
  std::ranges::transform(slots, values, [&](int64_t slot) {
    return weights.at(first_token + slot / weights.cols(), slot % weights.cols());
  });
  return values;
}

GateAndUp::GateAndUp(const ExpertsCall& call, Arithmetic arithmetic)
    : gate(call.options.gate_scale, call.options.gate_bias),
      up(call.options.up_scale, call.options.up_bias),
      call_(call),
      x_(call.x),
      up_input_(select_gemm(call.up.storage(), call.x.dtype(), arithmetic), x_.cols(), arithmetic),
      gate_input_(select_gemm((call.gate.defined() ? call.gate : call.up).storage(), call.x.dtype(),
                              arithmetic),
                  x_.cols(), arithmetic) {}

void GateAndUp::reserve(Plan& plan, int64_t rows) {
  up_input_.reserve(plan, rows);
  gate_input_.data = up_input_.data;
  if (!shares_input()) gate_input_.reserve(plan, rows);
}

void GateAndUp::prepare(Scratch& scratch, Range rows, int64_t token_offset) const {
  up_input_.fill(scratch, rows, x_, token_offset);
  if (!shares_input()) gate_input_.fill(scratch, rows, x_, token_offset);
}

// The projections are linear, so weighting them is weighting their input.
Sums GateAndUp::project(Scratch::Frame& frame, const ExpertSlots& batch, Range rows) const {
  Scratch& scratch = frame.scratch();
  const int64_t count = std::ssize(batch.slots);
  const auto row_of = [&](int64_t index) { return batch.slots[index] / batch.per_row; };
  const auto factors = [&](const Affine& affine) {
    return affine.factors(frame, batch.expert, count, batch.input_weights);
  };
  // Interleaved sums start a row late, so that each is parted into the row before it.
  const int64_t stride = output_stride(2 * rows.size());
  const Sums sums{take_task_sums(frame, (count + 1) * stride), stride};
  const Sums ups = sums.from_column(rows.size());
  const Matrix up_matrix(call_.up, batch.expert);
  std::optional<Matrix> both;
  if (call_.gate.defined()) {
    const Matrix gate_matrix(call_.gate, batch.expert);
    if (!gate.scale.present() && !up.scale.present()) both = interleaved(gate_matrix, up_matrix);
    if (!both)
      gate_input_.multiply_by(scratch, gate_matrix, rows, count, row_of, sums, factors(gate));
  }
  if (both) {
    const Range pairs{2 * rows.begin, std::min(2 * rows.end, padded(both->rows))};
    up_input_.multiply_by(scratch, *both, pairs, count, row_of, {sums.row(1), stride}, factors(up));
    for (int64_t index = 0; index < count; ++index) {
      const float* computed = sums.row(index + 1);
      for (int64_t col = 0; col < pairs.size() / 2; ++col) {
        sums.row(index)[col] = computed[2 * col];
        ups.row(index)[col] = computed[2 * col + 1];
      }
    }
  } else {
    up_input_.multiply_by(scratch, up_matrix, rows, count, row_of, ups, factors(up));
  }
  gate.add_bias(scratch, batch.expert, rows, count, sums);
  up.add_bias(scratch, batch.expert, rows, count, ups);
  return sums;
}

}  // namespace moemesh::cpu
