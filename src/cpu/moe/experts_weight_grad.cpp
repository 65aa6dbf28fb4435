// The gradients of the experts' matrices. They go in waves of experts and not in rounds of tokens,
// so that each matrix is rounded and written once.
#include <algorithm>
#include <numeric>

#include "cpu/gemm/outer_sum.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/hidden_grad.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

class WeightGrad {
 public:
  WeightGrad(Plan& plan, ExpertsGradCall call, const Tensor& gate_grad, const Tensor& up_grad,
             const Tensor& down_grad)
      : whole_call_(std::move(call)),
        call_(whole_call_.forward),
        ids_(plan, call_.ids, call_.up.size(0)),
        slots_(plan, ids_, {0, call_.x.size(0)}),
        waves_(plan, ids_.experts(), call_.ids.numel(),
               [this](int64_t expert) { return slots_.places_of(expert); }),
        batches_(plan, ids_.experts(), waves_.most_rows()),
        x_(call_.x),
        weights_(whole_call_.weights()),
        out_grad_(whole_call_.out_grad),
        hidden_(whole_call_, plan.arithmetic()),
        weighs_input_(call_.input_weights.defined()),
        slots_per_grad_(whole_call_.out_grad.ndim() == 3 ? 1 : ids_.top_k()),
        hidden_size_(call_.x.size(1)),
        width_(call_.up.size(1)),
        row_numbers_(plan.take<int64_t>(waves_.most_rows())),
        row_weights_(plan.take<float>(waves_.most_rows())),
        xs_(waves_.take_rows(plan, hidden_size_)),
        out_grads_(waves_.take_rows(plan, hidden_size_)),
        hiddens_(waves_.take_rows(plan, width_)),
        gate_grads_(waves_.take_rows(plan, width_)),
        up_grads_(waves_.take_rows(plan, width_)),
        sums_{OuterSums(plan, waves_, gate_grads_, xs_, gate_grad),
              OuterSums(plan, waves_, up_grads_, xs_, up_grad),
              OuterSums(plan, waves_, out_grads_, hiddens_, down_grad)} {
    hidden_.inward.reserve(plan, waves_.most_rows());
    hidden_.out_grads.reserve(plan, waves_.most_rows());
    waves_.plan_each(plan, [&] { plan_wave(plan); });
  }

 private:
  void plan_wave(Plan& plan) {
    const Plan::Frame frame(plan);
    waves_.plan_rows(plan, 4 * hidden_size_, [this](Scratch& scratch, int64_t row, int64_t place) {
      place < 0 ? clear_row(row) : read_slot(scratch, row, slots_.slot_at[place]);
    });
    plan.step([this] {
      batches_.count = 0;
      for (const Stretch& stretch : waves_.stretches()) batches_.add(stretch.matrix, stretch.rows);
    });
    plan_product(plan, batches_, {width_, 3 * hidden_size_, hidden_.unit()},
                 [this](Scratch& scratch, const Batch& batch, Range cols) {
                   compute_factors(scratch, batch, cols);
                 });
    for (const OuterSums& sums : sums_) sums.plan_wave(plan);
  }

  void clear_row(int64_t row) const {
    for (const SumRows* rows : {&xs_, &out_grads_, &hiddens_, &gate_grads_, &up_grads_}) {
      std::fill_n(rows->row(row), rows->stride, 0.0F);
    }
  }

  void read_slot(Scratch& scratch, int64_t row, int64_t slot) const {
    const int64_t token = slot / ids_.top_k();
    row_numbers_[row] = row;
    row_weights_[row] = weights_.present() ? weights_.at(token, slot % ids_.top_k()) : 1;
    hidden_.inward.prepare(scratch, {row, row + 1}, token - row);
    x_.read(token, 0, hidden_size_, xs_.row(row));
    out_grad_.read(slot / slots_per_grad_, 0, hidden_size_, out_grads_.row(row));
    hidden_.out_grads.write(row, {0, padded(hidden_size_)}, out_grads_.row(row));
  }

  void compute_factors(Scratch& scratch, const Batch& batch, Range cols) const {
    const auto [first, end] = batch.tokens;
    Scratch::Frame frame(scratch);
    const HiddenRows rows = hidden_.compute(frame,
                                            {batch.expert,
                                             {row_numbers_.get() + first, row_numbers_.get() + end},
                                             1,
                                             weighs_input_ ? row_weights_.get() + first : nullptr},
                                            1, cols);
    for (int64_t row = first; row < end; ++row) {
      const auto keep = [&](Sums from, const SumRows& to, float factor) {
        float* values = to.row(row) + cols.begin;
        std::copy_n(from.row(row - batch.tokens.begin), cols.size(), values);
        row_kernels().scale(factor, cols.size(), values);
      };
      const float weight = row_weights_[row];
      keep(rows.hidden, hiddens_,
           hidden_.down.scale_of(batch.expert) * (weighs_input_ ? 1 : weight));
      keep(rows.up_grad, up_grads_, weight);
      if (call_.gate.defined()) keep(rows.gate_grad, gate_grads_, weight);
    }
  }

  ExpertsGradCall whole_call_;
  const ExpertsCall& call_;
  ExpertIds ids_;
  SortedSlots slots_;
  Waves waves_;
  RoutedBatches batches_;  // of the wave's rows
  FloatRows x_;
  FloatRows weights_;
  FloatRows out_grad_;
  HiddenGrad hidden_;  // with a prepared row for each of the wave's
  bool weighs_input_;
  int64_t slots_per_grad_;
  int64_t hidden_size_;
  int64_t width_;
  Address<int64_t> row_numbers_;
  Address<float> row_weights_;
  // The factors of the outer products.
  SumRows xs_, out_grads_, hiddens_, gate_grads_, up_grads_;
  std::array<OuterSums, 3> sums_;
};

}  // namespace

void plan_experts_weight_grad(Plan& plan, const ExpertsGradCall& call, const Tensor& gate_grad,
                              const Tensor& up_grad, const Tensor& down_grad) {
  if (!gate_grad.defined() && !up_grad.defined() && !down_grad.defined()) return;
  plan.keep<WeightGrad>(plan, call, gate_grad, up_grad, down_grad);
}

}  // namespace moemesh::cpu
