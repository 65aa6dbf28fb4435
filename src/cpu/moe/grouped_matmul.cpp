// The CPU kernels of grouped_matmul and its gradient.
#include "core/registry.h"
#include "cpu/gemm/outer_sum.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

/// Multiplies each slot of `x` by its expert's matrix of `w`, or by its transpose. A `y` of two
/// dims gets the sum of each token's slots.
class SlotProducts {
 public:
  SlotProducts(Plan& plan, const Tensor& x, const ExpertIds& ids, Tensor w, bool transposed,
               const Tensor& y)
      : inputs_(x),
        results_(y),
        w_(std::move(w)),
        transposed_(transposed),
        top_k_(ids.top_k()),
        rows_per_token_(x.ndim() == 3 ? top_k_ : 1),
        sums_slots_(y.ndim() == 2),
        prepared_((transposed ? select_transposed_gemm : select_gemm)(w_.storage(), x.dtype(),
                                                                      plan.arithmetic()),
                  inputs_.cols(), plan.arithmetic()) {
    const int64_t term_stride = sums_slots_ ? output_stride(results_.cols()) : 0;
    const int64_t round =
        tokens_per_round(x.size(0), std::max<int64_t>(rows_per_token_, 1) * prepared_.stride +
                                        top_k_ * (4 * term_stride + SortedSlots::kBytesPerSlot));
    prepared_.reserve(plan, round * rows_per_token_);
    terms_ = SumRows(plan, round * top_k_, term_stride);
    for (int64_t first = 0; first < x.size(0); first += round) {
      const Plan::Frame frame(plan);
      plan_round(plan, plan.keep<SortedSlots>(plan, ids,
                                              Range{first, std::min(first + round, x.size(0))}));
    }
  }

 private:
  void plan_round(Plan& plan, const SortedSlots& slots) const {
    plan.chunks(
        slots.tokens.size(), rows_per_token_ * inputs_.cols(),
        [this, &slots](Range tokens, Scratch& scratch) { prepare(scratch, slots, tokens); });
    plan_product(plan, slots.batches,
                 {results_.cols(), inputs_.cols(),
                  transposed_ ? transposed_row_unit(w_.storage()) : kPanelRows},
                 [this, &slots](Scratch& scratch, const Batch& batch, Range rows) {
                   multiply_batch(scratch, slots, batch, rows);
                 });
    if (!sums_slots_) return;
    plan.chunks(slots.tokens.size(), top_k_ * results_.cols(),
                [this, &slots](Range tokens, Scratch& scratch) { add_up(scratch, slots, tokens); });
  }

  void prepare(Scratch& scratch, const SortedSlots& slots, Range tokens) const {
    const int64_t first = slots.tokens.begin;
    prepared_.fill(scratch, {tokens.begin * rows_per_token_, tokens.end * rows_per_token_}, inputs_,
                   first * rows_per_token_);
    for (int64_t slot = tokens.begin * top_k_; !sums_slots_ && slot < tokens.end * top_k_; ++slot) {
      if (slots.place_of[slot] < 0) results_.write_zeros(first * top_k_ + slot);
    }
  }

  void multiply_batch(Scratch& scratch, const SortedSlots& slots, const Batch& batch,
                      Range rows) const {
    const Matrix stored(w_, batch.expert);
    const Matrix matrix = transposed_ ? stored.transposed() : stored;
    const auto input_of = [&](int64_t place) {
      return slots.slot_at[place] / (top_k_ / rows_per_token_);
    };
    const Range places = batch.tokens;
    if (sums_slots_) {
      return prepared_.multiply_by(
          scratch, matrix, rows, places.size(),
          [&](int64_t index) { return input_of(places.begin + index); },
          terms_.from(places.begin, rows.begin));
    }
    prepared_.multiply_into(scratch, matrix, rows, places, input_of, results_, [&](int64_t place) {
      return slots.tokens.begin * top_k_ + slots.slot_at[place];
    });
  }

  void add_up(Scratch& scratch, const SortedSlots& slots, Range tokens) const {
    const FloatRows no_weights{Tensor()};
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const auto term_of = [&](int64_t choice) {
        const int64_t place = slots.place_of[token * top_k_ + choice];
        return place < 0 ? nullptr : terms_.row(place);
      };
      combine_token(scratch, slots.tokens.begin + token, {0, results_.cols()}, top_k_, no_weights,
                    term_of, results_);
    }
  }

  FloatRows inputs_;
  FloatRows results_;
  Tensor w_;
  bool transposed_;
  int64_t top_k_;
  int64_t rows_per_token_;
  bool sums_slots_;
  PreparedRows prepared_;
  SumRows terms_;  // by place
};

void multiply_slots(Plan& plan, const Tensor& x, const ExpertIds& ids, const Tensor& w,
                    bool transposed, const Tensor& y) {
  const Plan::Frame frame(plan);
  if (y.numel() > 0) plan.keep<SlotProducts>(plan, x, ids, w, transposed, y);
}

void grouped_matmul(Plan& plan, const Tensor& x, const Tensor& ids, const Tensor& w,
                    const Tensor& y) {
  multiply_slots(plan, x, ExpertIds(plan, ids, w.size(0)), w, false, y);
}

void grouped_matmul_grad(Plan& plan, const Tensor& x, const Tensor& ids, const Tensor& w,
                         const Tensor& out_grad, bool /*frozen*/, const Tensor& x_grad,
                         const Tensor& w_grad) {
  const ExpertIds choices(plan, ids, w.size(0));
  multiply_slots(plan, out_grad, choices, w, true, x_grad);
  if (!w_grad.defined()) return;
  const auto& slots = plan.keep<SortedSlots>(plan, choices, Range{0, x.size(0)});
  const int64_t slots_per_row = x.ndim() == 3 ? 1 : choices.top_k();
  plan_outer_sums(
      plan, ids.numel(), [&](int64_t expert) { return slots.places_of(expert); },
      FloatRows(out_grad), [&](int64_t place) { return slots.slot_at[place]; }, FloatRows(x),
      [&, slots_per_row](int64_t place) { return slots.slot_at[place] / slots_per_row; }, w_grad);
}

const RegisterKernel<kernel::GroupedMatmul> kGroupedMatmul({.plan = grouped_matmul});
const RegisterKernel<kernel::GroupedMatmulGrad> kGroupedMatmulGrad({.plan = grouped_matmul_grad});

}  // namespace
}  // namespace moemesh::cpu
