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

/// One call, in the steps of the forward. The first tasks go back to the gradients of gate and up,
/// the second take those to each slot's input, and a token's slots are then summed by weight.
class ExpertsGradRun {
 public:
  ExpertsGradRun(const ExpertsGradCall& call, const Tensor& x_grad, const Tensor& weights_grad)
      : call_(call.forward),
        ids_(team_, call_.ids, call_.up.size(0)),
        x_(call_.x),
        weights_(call.weights()),
        out_grad_(call.out_grad),
        x_grad_(x_grad),
        weights_grad_(weights_grad),
        hidden_(call, team_.settings()),
        weighs_input_(call_.input_weights.defined()),
        grads_per_token_(call.out_grad.ndim() == 3 ? ids_.top_k() : 1),
        hidden_size_(call_.x.size(1)),
        width_(call_.up.size(1)),
        in_pairs_(all_interleaved(call_.gate, call_.up)),
        gate_apart_(call_.gate.defined() && !in_pairs_),
        up_grads_(kernel_for(call_.up), (in_pairs_ ? 2 : 1) * padded(width_)),
        gate_grads_(kernel_for(gate_apart_ ? call_.gate : call_.up), gate_apart_ ? width_ : 0) {}

  void run() {
    const int64_t tokens = call_.x.size(0);
    const int64_t top_k = ids_.top_k();
    PreparedRows& out_grads = hidden_.out_grads;
    x_grads_.stride = output_stride(hidden_size_);
    dots_.stride = padded(width_) / kDepthUnit;
    const int64_t slot_bytes =
        up_grads_.stride + gate_grads_.stride + 4 * (x_grads_.stride + dots_.stride);
    const int64_t token_bytes =
        hidden_.inward.row_bytes() + grads_per_token_ * out_grads.stride + top_k * slot_bytes;
    const int64_t round =
        tokens_per_round(tokens, token_bytes + top_k * SortedSlots::kBytesPerSlot);

    Scratch::Frame workspace(team_.scratch());
    out_grads.data = hidden_.inward.place(workspace.take(round * token_bytes), round);
    up_grads_.data = out_grads.row(round * grads_per_token_);
    gate_grads_.data = up_grads_.row(round * top_k);
    x_grads_.data = reinterpret_cast<float*>(gate_grads_.row(round * top_k));
    dots_.data = x_grads_.row(round * top_k);

    for (int64_t first = 0; first < tokens; first += round) {
      tokens_ = {first, std::min(first + round, tokens)};
      Scratch::Frame frame(team_.scratch());
      const SortedSlots slots(team_, frame, ids_, tokens_);
      for_chunks(team_, tokens_.size(), (1 + grads_per_token_) * hidden_size_,
                 [&](Range rows, Team& alone) {
                   hidden_.inward.prepare(alone, rows, first);
                   out_grads.fill(alone,
                                  {rows.begin * grads_per_token_, rows.end * grads_per_token_},
                                  out_grad_, first * grads_per_token_);
                 });
      if (!slots.batches.list.empty()) run_batches(frame, slots);
      deliver(slots);
    }
  }

 private:
  [[nodiscard]] const GemmKernel& kernel_for(const Tensor& weight) const {
    return select_transposed_gemm(weight.storage(), call_.x.dtype(), team_.settings());
  }

  void run_batches(Scratch::Frame& frame, const SortedSlots& slots) {
    const Batches& batches = slots.batches;
    const int64_t projections = call_.gate.defined() ? 2 : 1;
    const int input_unit =
        std::max(Matrix(call_.up).transposed().row_unit(),
                 gate_apart_ ? Matrix(call_.gate).transposed().row_unit() : kPanelRows);
    const auto first = cut_tasks(frame, batches, width_, (projections + 1) * hidden_size_,
                                 team_.size(), hidden_.unit(), projections * hidden_size_ * width_);
    const auto second =
        cut_tasks(frame, batches, hidden_size_, projections * width_, team_.size(), input_unit);
    run_chained(
        team_, batches,
        is_brief(batches, (2 * projections + 1) * padded(hidden_size_) * padded(width_)), first,
        [&](Team& alone, const Batch& batch, Range cols) {
          back_to_projections(alone, slots.of(batch.tokens), batch, cols);
        },
        second,
        [&](Team& alone, const Batch& batch, Range cols) { back_to_input(alone, batch, cols); });
  }

  void back_to_projections(Team& team, std::span<const int64_t> slots, const Batch& batch,
                           Range cols) const {
    Scratch::Frame frame(team.scratch());
    const float* weights =
        weighs_input_ ? weights_of_slots(frame, weights_, tokens_.begin, slots) : nullptr;
    const HiddenRows rows =
        hidden_.compute(team, frame, {batch.expert, slots, ids_.top_k(), weights},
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
        up_grads_.write(place, {2 * cols.begin, 2 * cols.end}, pairs);
      } else {
        up_grads_.write(place, cols, up);
        if (gate_apart_) gate_grads_.write(place, cols, gate);
      }
    }
  }

  void back_to_input(Team& team, const Batch& batch, Range cols) const {
    const int64_t count = batch.tokens.size();
    const auto place_of = [&](int64_t index) { return batch.tokens.begin + index; };
    const Sums sums{x_grads_.row(batch.tokens.begin) + cols.begin, x_grads_.stride};
    Matrix up(call_.up, batch.expert);
    if (in_pairs_) up = interleaved(Matrix(call_.gate, batch.expert), up).value();
    up_grads_.multiply_by(team, up.transposed(), cols, count, place_of, sums);
    if (!gate_apart_) return;
    Scratch::Frame frame(team.scratch());
    const int64_t stride = output_stride(cols.size());
    const Sums through_gate{take_task_sums(frame, count * stride), stride};
    gate_grads_.multiply_by(team, Matrix(call_.gate, batch.expert).transposed(), cols, count,
                            place_of, through_gate);
    for (int64_t index = 0; index < count; ++index) {
      row_kernels().add_scaled(through_gate.row(index), 1, cols.size(), sums.row(index));
    }
  }

  void deliver(const SortedSlots& slots) {
    const int64_t top_k = ids_.top_k();
    for_chunks(team_, tokens_.size(), top_k * hidden_size_, [&](Range tokens, Team& alone) {
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        const auto places = slots.place_of.subspan(token * top_k, top_k);
        const auto grad_of = [&](int64_t slot) {
          return places[slot] < 0 ? nullptr : x_grads_.row(places[slot]);
        };
        combine_token(alone, tokens_.begin + token, top_k, weights_, grad_of, x_grad_);
        if (weights_grad_.present()) write_weights_grad(alone, tokens_.begin + token, places);
      }
    });
  }

  /// The product of what a weight multiplies with the gradient of the result.
  void write_weights_grad(Team& team, int64_t token, std::span<const int64_t> places) const {
    const FloatRows& bias = hidden_.down.bias;
    const int64_t count = padded(hidden_size_);
    Scratch::Frame frame(team.scratch());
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

  const ExpertsCall& call_;
  Team team_;
  ExpertIds ids_;
  FloatRows x_;
  FloatRows weights_;
  FloatRows out_grad_;
  FloatRows x_grad_;
  FloatRows weights_grad_;
  HiddenGrad hidden_;
  bool weighs_input_;
  int64_t grads_per_token_;
  int64_t hidden_size_;
  int64_t width_;
  bool in_pairs_;  // whether up_grads_ alternates gate's with up's, as their rows do
  bool gate_apart_;
  // By place, and without the routing weight.
  PreparedRows up_grads_;
  PreparedRows gate_grads_;
  Sums x_grads_{};
  Sums dots_{};   // of the hidden row with its gradient
  Range tokens_;  // of the current round
};

}  // namespace

void run_experts_grad(const ExpertsGradCall& call, const Tensor& x_grad,
                      const Tensor& weights_grad) {
  if (x_grad.size(0) > 0) ExpertsGradRun(call, x_grad, weights_grad).run();
}

}  // namespace moemesh::cpu
