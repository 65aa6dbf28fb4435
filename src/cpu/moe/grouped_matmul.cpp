// The CPU kernel of grouped_matmul.
#include "core/registry.h"
#include "cpu/gemm/linear.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

void grouped_matmul(const Tensor& x, const Tensor& ids, const Tensor& w, const Tensor& y) {
  Team team;
  const ExpertIds choices(team, ids, w.size(0));
  if (y.numel() == 0) return;
  const FloatRows inputs(x);
  const FloatRows outputs(y);
  const int64_t top_k = choices.top_k();
  const int64_t depth = inputs.cols();
  const int64_t rows_per_token = x.ndim() == 3 ? top_k : 1;
  PreparedRows prepared(select_gemm(w.storage(), x.dtype(), team.settings()), depth);
  const int64_t round = tokens_per_round(
      x.size(0), rows_per_token * prepared.stride + top_k * SortedSlots::kBytesPerSlot);

  for (int64_t first = 0; first < x.size(0); first += round) {
    const Range tokens{first, std::min(first + round, x.size(0))};
    Scratch::Frame frame(team.scratch());
    prepared.data = frame.take(tokens.size() * rows_per_token * prepared.stride);
    const SortedSlots slots(team, frame, choices, tokens);
    for_chunks(team, tokens.size(), rows_per_token * depth, [&](Range chunk, Team& alone) {
      prepared.fill(alone, {chunk.begin * rows_per_token, chunk.end * rows_per_token}, inputs,
                    first * rows_per_token);
      for (int64_t slot = chunk.begin * top_k; slot < chunk.end * top_k; ++slot) {
        if (slots.place_of[slot] < 0) outputs.write_zeros(first * top_k + slot);
      }
    });
    multiply_batches(
        team, slots.batches, depth, [&](int64_t expert) { return Matrix(w, expert); }, prepared,
        [&](int64_t place) { return slots.slot_at[place] / (top_k / rows_per_token); }, outputs,
        [&](int64_t place) { return first * top_k + slots.slot_at[place]; });
  }
}

const RegisterKernel<kernel::GroupedMatmul> kGroupedMatmul({.run = grouped_matmul,
                                                            .strided_outputs = true});

}  // namespace
}  // namespace moemesh::cpu
