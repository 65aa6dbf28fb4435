// The CPU kernels of grouped_matmul and its gradient.
#include "core/registry.h"
#include "cpu/gemm/linear.h"
#include "cpu/gemm/outer_sum.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

/// Multiplies each slot of `x` by its expert's matrix of `w`, or by its transpose. A `y` of two
/// dims gets the sum of each token's slots.
void multiply_slots(Team& team, const Tensor& x, const ExpertIds& ids, const Tensor& w,
                    bool transposed, const Tensor& y) {
  if (y.numel() == 0) return;
  const FloatRows inputs(x);
  const FloatRows results(y);
  const int64_t top_k = ids.top_k();
  const int64_t depth = inputs.cols();
  const int64_t rows_per_token = x.ndim() == 3 ? top_k : 1;
  const bool sums_slots = y.ndim() == 2;
  const int64_t term_stride = sums_slots ? output_stride(results.cols()) : 0;
  const auto select = transposed ? select_transposed_gemm : select_gemm;
  PreparedRows prepared(select(w.storage(), x.dtype(), team.settings()), depth);
  const int64_t round =
      tokens_per_round(x.size(0), std::max<int64_t>(rows_per_token, 1) * prepared.stride +
                                      top_k * (4 * term_stride + SortedSlots::kBytesPerSlot));
  const auto matrix_of = [&](int64_t expert) {
    return transposed ? Matrix(w, expert).transposed() : Matrix(w, expert);
  };

  for (int64_t first = 0; first < x.size(0); first += round) {
    const Range tokens{first, std::min(first + round, x.size(0))};
    Scratch::Frame frame(team.scratch());
    prepared.data = frame.take(tokens.size() * rows_per_token * prepared.stride);
    const SortedSlots slots(team, frame, ids, tokens);
    for_chunks(team, tokens.size(), rows_per_token * depth, [&](Range chunk, Team& alone) {
      prepared.fill(alone, {chunk.begin * rows_per_token, chunk.end * rows_per_token}, inputs,
                    first * rows_per_token);
      for (int64_t slot = chunk.begin * top_k; !sums_slots && slot < chunk.end * top_k; ++slot) {
        if (slots.place_of[slot] < 0) results.write_zeros(first * top_k + slot);
      }
    });
    const auto multiply_into = [&](const FloatRows& out, int64_t first_row) {
      multiply_batches(
          team, slots.batches, depth, matrix_of, prepared,
          [&](int64_t place) { return slots.slot_at[place] / (top_k / rows_per_token); }, out,
          [&](int64_t place) { return first_row + slots.slot_at[place]; });
    };
    if (!sums_slots) {
      multiply_into(results, first * top_k);
      continue;
    }
    const Tensor terms = frame.tensor({tokens.size() * top_k, term_stride}, DType::Float32);
    multiply_into(FloatRows(terms.slice(1, 0, results.cols())), 0);
    const FloatRows no_weights{Tensor()};
    for_chunks(team, tokens.size(), top_k * results.cols(), [&](Range chunk, Team& alone) {
      for (int64_t token = chunk.begin; token < chunk.end; ++token) {
        const auto term_of = [&](int64_t choice) {
          const int64_t slot = token * top_k + choice;
          return slots.place_of[slot] < 0 ? nullptr : terms.data<float>() + slot * term_stride;
        };
        combine_token(alone, first + token, top_k, no_weights, term_of, results);
      }
    });
  }
}

void grouped_matmul(const Tensor& x, const Tensor& ids, const Tensor& w, const Tensor& y) {
  Team team;
  multiply_slots(team, x, ExpertIds(team, ids, w.size(0)), w, false, y);
}

void grouped_matmul_grad(const Tensor& x, const Tensor& ids, const Tensor& w,
                         const Tensor& out_grad, bool /*frozen*/, const Tensor& x_grad,
                         const Tensor& w_grad) {
  Team team;
  const ExpertIds choices(team, ids, w.size(0));
  multiply_slots(team, out_grad, choices, w, true, x_grad);
  if (!w_grad.defined()) return;
  const FloatRows inputs(x);
  const FloatRows grads(out_grad);
  const int64_t slots_per_row = x.ndim() == 3 ? 1 : choices.top_k();
  const auto run_expert = [&](Team& its_team, int64_t expert, std::span<const int64_t> slots) {
    sum_outer_products(
        its_team, std::ssize(slots), grads, [&](int64_t index) { return slots[index]; }, inputs,
        [&](int64_t index) { return slots[index] / slots_per_row; }, w_grad.select(0, expert));
  };
  for_each_expert(team, choices, x.size(0), padded(w.size(1)) * padded(w.size(2)), run_expert);
}

const RegisterKernel<kernel::GroupedMatmul> kGroupedMatmul({.run = grouped_matmul,
                                                            .strided_outputs = true});
const RegisterKernel<kernel::GroupedMatmulGrad> kGroupedMatmulGrad({.run = grouped_matmul_grad,
                                                                    .strided_outputs = true});

}  // namespace
}  // namespace moemesh::cpu
