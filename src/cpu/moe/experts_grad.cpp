// The gradients of the experts' input and of the routing weights.
#include "cpu/moe/experts_grad.h"

#include <algorithm>
#include <numeric>

#include "cpu/gemm/selection.h"
#include "cpu/moe/hidden_grad.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

bool all_interleaved(const Tensor& gate, const Tensor& up) {
  if (!gate.defined()) return false;
  for (int64_t expert = 0; expert < up.size(0); ++expert) {
    if (!interleaved(Matrix(gate, expert), Matrix(up, expert))) return false;
  }
  return true;
}

/// The steps of the forward. The first tasks go back to the gradients of gate and up, the second
/// take those to each slot's input, and a token's slots are then summed by weight.
class ExpertsGrad {
 public:
  ExpertsGrad(Plan& plan, ExpertsGradCall call, const Tensor& x_grad, const Tensor& weights_grad)
      : whole_call_(std::move(call)),
        call_(whole_call_.forward),
        ids_(plan, call_.ids, call_.up.size(0)),
        x_(call_.x),
        weights_(whole_call_.weights()),
        out_grad_(whole_call_.out_grad),
        x_grad_(x_grad),
        weights_grad_(weights_grad),
        hidden_(whole_call_, plan.arithmetic()),
        weighs_input_(call_.input_weights.defined()),
        goes_to_input_(x_grad.defined() || weighs_input_),
        grads_per_token_(whole_call_.out_grad.ndim() == 3 ? ids_.top_k() : 1),
        hidden_size_(call_.x.size(1)),
        width_(call_.up.size(1)),
        up_grads_(rows_for(plan, call_.up, width_)),
        gate_grads_(call_.gate.defined() ? rows_for(plan, call_.gate, width_)
                                         : rows_for(plan, call_.up, 0)),
        pair_grads_(rows_for(plan, call_.up, call_.gate.defined() ? 2 * padded(width_) : 0)) {
    const int64_t tokens = call_.x.size(0);
    const int64_t top_k = ids_.top_k();
    const int64_t dots = padded(width_) / kDepthUnit;
    const int64_t grads_bytes = std::max(up_grads_.stride + gate_grads_.stride, pair_grads_.stride);
    const int64_t slot_bytes =
        grads_bytes + 4 * (output_stride(hidden_size_) + dots) + SortedSlots::kBytesPerSlot;
    const int64_t round = tokens_per_round(tokens, hidden_.inward.row_bytes() +
                                                       grads_per_token_ * hidden_.out_grads.stride +
                                                       top_k * slot_bytes);
    hidden_.inward.reserve(plan, round);
    hidden_.out_grads.reserve(plan, round * grads_per_token_);
    pair_grads_.data = up_grads_.data = plan.take(round * top_k * grads_bytes);
    gate_grads_.data = up_grads_.data + round * top_k * up_grads_.stride;
    x_grads_ = SumRows(plan, round * top_k, output_stride(hidden_size_));
    dots_ = SumRows(plan, round * top_k, dots);

    // Only the addresses tell.
    plan.step([this] { in_pairs_ = all_interleaved(call_.gate, call_.up); });
    for (int64_t first = 0; first < tokens; first += round) {
      plan_round(plan, {first, std::min(first + round, tokens)});
    }
  }

 private:
  [[nodiscard]] PreparedRows rows_for(const Plan& plan, const Tensor& weight, int64_t width) const {
    return {select_transposed_gemm(weight.storage(), call_.x.dtype(), plan.arithmetic()), width,
            plan.arithmetic()};
  }
  [[nodiscard]] bool has_gate_apart() const { return call_.gate.defined() && !in_pairs_; }

  void plan_round(Plan& plan, Range tokens) const {
    const Plan::Frame frame(plan);
    const auto& slots = plan.keep<SortedSlots>(plan, ids_, tokens);
    plan.chunks(tokens.size(), (1 + grads_per_token_) * hidden_size_,
                [this, first = tokens.begin](Range rows, Scratch& scratch) {
                  hidden_.inward.prepare(scratch, rows, first);
                  hidden_.out_grads.fill(
                      scratch, {rows.begin * grads_per_token_, rows.end * grads_per_token_},
                      out_grad_, first * grads_per_token_);
                });

    const int64_t projections = call_.gate.defined() ? 2 : 1;
    const ProductShape inward{width_, (projections + 1) * hidden_size_, hidden_.unit()};
    const auto to_projections = [this, &slots](Scratch& scratch, const Batch& batch, Range cols) {
      back_to_projections(scratch, slots, batch, cols);
    };
    if (goes_to_input_) {
      const int unit =
          std::max(transposed_row_unit(call_.up.storage()),
                   call_.gate.defined() ? transposed_row_unit(call_.gate.storage()) : kPanelRows);
      plan_two_products(plan, slots.batches, inward, to_projections,
                        {hidden_size_, projections * width_, unit},
                        [this](Scratch& scratch, const Batch& batch, Range cols) {
                          back_to_input(scratch, batch, cols);
                        });
    } else {
      plan_product(plan, slots.batches, inward, to_projections);
    }
    plan.chunks(tokens.size(), ids_.top_k() * hidden_size_,
                [this, &slots](Range rows, Scratch& scratch) { deliver(scratch, slots, rows); });
  }

  void back_to_projections(Scratch& scratch, const SortedSlots& sorted, const Batch& batch,
                           Range cols) const {
    const std::span<const int64_t> slots = sorted.of(batch.tokens);
    Scratch::Frame frame(scratch);
    const float* weights =
        weighs_input_ ? weights_of_slots(frame, weights_, sorted.tokens.begin, slots) : nullptr;
    const HiddenRows rows = hidden_.compute(frame, {batch.expert, slots, ids_.top_k(), weights},
                                            ids_.top_k() / grads_per_token_, cols);
    auto* pairs = frame.take<float>(in_pairs_ ? 2 * cols.size() : 0);
    for (int64_t index = 0; index < std::ssize(slots); ++index) {
      const int64_t place = batch.tokens.begin + index;
      // A sum for each unit, so that the cut into tasks changes no bit of their total.
      for (int64_t col = 0; col < cols.size(); col += kDepthUnit) {
        dots_.row(place)[(cols.begin + col) / kDepthUnit] = row_kernels().dot(
            rows.hidden.row(index) + col, rows.hidden_grad.row(index) + col, kDepthUnit);
      }
      const float* gate = rows.gate_grad.row(index);
      const float* up = rows.up_grad.row(index);
      if (in_pairs_) {
        for (int64_t col = 0; col < cols.size(); ++col) {
          pairs[2 * col] = gate[col];
          pairs[2 * col + 1] = up[col];
        }
        pair_grads_.write(place, {2 * cols.begin, 2 * cols.end}, pairs);
      } else {
        up_grads_.write(place, cols, up);
        if (has_gate_apart()) gate_grads_.write(place, cols, gate);
      }
    }
  }

  void back_to_input(Scratch& scratch, const Batch& batch, Range cols) const {
    const int64_t count = batch.tokens.size();
    const auto place_of = [&](int64_t index) { return batch.tokens.begin + index; };
    const Sums sums = x_grads_.from(batch.tokens.begin, cols.begin);
    Matrix up(call_.up, batch.expert);
    if (in_pairs_) up = interleaved(Matrix(call_.gate, batch.expert), up).value();
    (in_pairs_ ? pair_grads_ : up_grads_)
        .multiply_by(scratch, up.transposed(), cols, count, place_of, sums);
    if (!has_gate_apart()) return;
    Scratch::Frame frame(scratch);
    const int64_t stride = output_stride(cols.size());
    const Sums through_gate{take_task_sums(frame, count * stride), stride};
    gate_grads_.multiply_by(scratch, Matrix(call_.gate, batch.expert).transposed(), cols, count,
                            place_of, through_gate);
    for (int64_t index = 0; index < count; ++index) {
      row_kernels().add_scaled(through_gate.row(index), 1, cols.size(), sums.row(index));
    }
  }

  void deliver(Scratch& scratch, const SortedSlots& slots, Range tokens) const {
    const int64_t top_k = ids_.top_k();
    for (int64_t index = tokens.begin; index < tokens.end; ++index) {
      const int64_t token = slots.tokens.begin + index;
      const std::span<const int64_t> places(slots.place_of.get() + index * top_k, top_k);
      const auto grad_of = [&](int64_t slot) {
        return places[slot] < 0 ? nullptr : x_grads_.row(places[slot]);
      };
      if (x_grad_.present())
        combine_token(scratch, token, {0, x_grad_.cols()}, top_k, weights_, grad_of, x_grad_);
      if (weights_grad_.present()) write_weights_grad(scratch, token, places);
    }
  }

  /// The product of what a weight multiplies with the gradient of the result.
  void write_weights_grad(Scratch& scratch, int64_t token, std::span<const int64_t> places) const {
    const FloatRows& bias = hidden_.down.bias;
    const int64_t count = padded(hidden_size_);
    Scratch::Frame frame(scratch);
    auto* own = frame.take<float>(2 * count);
    float* bias_row = own + count;
    if (weighs_input_ || bias.present()) {
      (weighs_input_ ? x_ : out_grad_).read(token, 0, hidden_size_, own);
    }
    for (int64_t slot = 0; slot < std::ssize(places); ++slot) {
      double total = 0;
      if (const int64_t place = places[slot]; place >= 0 && weighs_input_) {
        total = row_kernels().dot(own, x_grads_.row(place), count);
      } else if (place >= 0) {
        total = std::accumulate(dots_.row(place), dots_.row(place + 1), 0.0);
        if (bias.present()) {
          bias.read(std::max<int64_t>(ids_.at(token, slot), 0), 0, hidden_size_, bias_row);
          total += row_kernels().dot(own, bias_row, count);
        }
      }
      const auto value = static_cast<float>(total);
      weights_grad_.write(token, slot, 1, &value);
    }
  }

  ExpertsGradCall whole_call_;
  const ExpertsCall& call_;
  ExpertIds ids_;
  FloatRows x_;
  FloatRows weights_;
  FloatRows out_grad_;
  FloatRows x_grad_;
  FloatRows weights_grad_;
  HiddenGrad hidden_;
  bool weighs_input_;
  bool goes_to_input_;
  int64_t grads_per_token_;
  int64_t hidden_size_;
  int64_t width_;
  bool in_pairs_ = false;  // whether the rows of gate and up alternate
  // By place, and without the routing weight.
  PreparedRows up_grads_;
  PreparedRows gate_grads_;
  PreparedRows pair_grads_;  // in the place of those two
  SumRows x_grads_;
  SumRows dots_;  // of the hidden row with its gradient
};

}  // namespace

void plan_experts_grad(Plan& plan, const ExpertsGradCall& call, const Tensor& x_grad,
                       const Tensor& weights_grad) {
  if (call.forward.x.size(0) == 0 || (!x_grad.defined() && !weights_grad.defined())) return;
  const Plan::Frame frame(plan);
  plan.keep<ExpertsGrad>(plan, call, x_grad, weights_grad);
}

}  // namespace moemesh::cpu
