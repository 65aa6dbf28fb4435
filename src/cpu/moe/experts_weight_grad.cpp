// The gradients of the experts' matrices. It goes expert by expert and not in rounds of tokens, so
// that each matrix is rounded and written once.
#include <algorithm>
#include <numeric>

#include "cpu/gemm/outer_sum.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/hidden_grad.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

/// The factors of the outer products, with a row for each slot of a stretch.
struct SlotFactors {
  Sums x, out_grad, hidden, gate_grad, up_grad;
};

class WeightGradRun {
 public:
  explicit WeightGradRun(const ExpertsGradCall& call)
      : call_(call.forward),
        ids_(team_, call_.ids, call_.up.size(0)),
        x_(call_.x),
        weights_(call.weights()),
        out_grad_(call.out_grad),
        hidden_(call, team_.settings()),
        weighs_input_(call_.input_weights.defined()),
        slots_per_grad_(call.out_grad.ndim() == 3 ? 1 : ids_.top_k()),
        hidden_size_(call_.x.size(1)),
        width_(call_.up.size(1)) {}

  void run(const Tensor& gate_grad, const Tensor& up_grad, const Tensor& down_grad) {
    const auto run_expert = [&](Team& team, int64_t expert, std::span<const int64_t> slots) {
      Scratch::Frame outer(team.scratch());
      const auto sum_into = [&](const Tensor& grad) {
        return OuterSum(outer, grad.defined() ? grad.select(0, expert) : grad, std::ssize(slots));
      };
      const OuterSum gate = sum_into(gate_grad);
      const OuterSum up = sum_into(up_grad);
      const OuterSum down = sum_into(down_grad);
      for_each_stretch(std::ssize(slots), [&](Range stretch) {
        Scratch::Frame frame(team.scratch());
        const SlotFactors rows =
            factors_of(team, frame, expert, slots.subspan(stretch.begin, stretch.size()));
        gate.add(team, stretch, rows.gate_grad, rows.x);
        up.add(team, stretch, rows.up_grad, rows.x);
        down.add(team, stretch, rows.out_grad, rows.hidden);
      });
    };
    for_each_expert(team_, ids_, call_.x.size(0), 6 * hidden_size_ * width_, run_expert);
  }

 private:
  SlotFactors factors_of(Team& team, Scratch::Frame& frame, int64_t expert,
                         std::span<const int64_t> slots) const {
    const int64_t count = std::ssize(slots);
    const auto take = [&](int64_t cols) { return take_stretch_rows(frame, count, cols); };
    const SlotFactors factors{take(hidden_size_), take(hidden_size_), take(width_), take(width_),
                              take(width_)};
    HiddenGrad hidden = hidden_;  // with prepared rows of its own, one for each slot
    hidden.out_grads.data = hidden.inward.place(
        frame.take(count * (hidden.inward.row_bytes() + hidden.out_grads.stride)), count);
    const auto indices = frame.span<int64_t>(count);
    std::iota(indices.begin(), indices.end(), 0);
    const float* weights = weights_of_slots(frame, weights_, 0, slots);

    for_chunks(team, count, 4 * hidden_size_, [&](Range chunk, Team& alone) {
      for (int64_t index = chunk.begin; index < chunk.end; ++index) {
        const int64_t token = slots[index] / ids_.top_k();
        hidden.inward.prepare(alone, {index, index + 1}, token - index);
        x_.read(token, 0, hidden_size_, factors.x.row(index));
        out_grad_.read(slots[index] / slots_per_grad_, 0, hidden_size_,
                       factors.out_grad.row(index));
        hidden.out_grads.write(index, {0, padded(hidden_size_)}, factors.out_grad.row(index));
      }
    });

    Batches batches(frame, 1, count);
    batches.add(expert, {0, count});
    const auto tasks =
        cut_tasks(frame, batches, width_, 3 * hidden_size_, team.size(), hidden.unit());
    team.for_each(std::ssize(tasks), [&](int64_t task, Team& alone) {
      const Range cols = tasks[task].rows;
      const Range batch = batches.list[tasks[task].batch].tokens;
      Scratch::Frame own(alone.scratch());
      const HiddenRows rows = hidden.compute(alone, own,
                                             {expert, indices.subspan(batch.begin, batch.size()), 1,
                                              weighs_input_ ? weights + batch.begin : nullptr},
                                             1, cols);
      for (int64_t index = batch.begin; index < batch.end; ++index) {
        const auto keep = [&](Sums from, Sums to, float factor) {
          float* values = to.row(index) + cols.begin;
          std::copy_n(from.row(index - batch.begin), cols.size(), values);
          row_kernels().scale(factor, cols.size(), values);
        };
        const float weight = weights != nullptr ? weights[index] : 1;
        keep(rows.hidden, factors.hidden,
             hidden.down.scale_of(expert) * (weighs_input_ ? 1 : weight));
        keep(rows.up_grad, factors.up_grad, weight);
        if (call_.gate.defined()) keep(rows.gate_grad, factors.gate_grad, weight);
      }
    });
    return factors;
  }

  const ExpertsCall& call_;
  Team team_;
  ExpertIds ids_;
  FloatRows x_;
  FloatRows weights_;
  FloatRows out_grad_;
  HiddenGrad hidden_;
  bool weighs_input_;
  int64_t slots_per_grad_;
  int64_t hidden_size_;
  int64_t width_;
};

}  // namespace

void run_experts_weight_grad(const ExpertsGradCall& call, const Tensor& gate_grad,
                             const Tensor& up_grad, const Tensor& down_grad) {
  if (!gate_grad.defined() && !up_grad.defined() && !down_grad.defined()) return;
  WeightGradRun(call).run(gate_grad, up_grad, down_grad);
}

}  // namespace moemesh::cpu
