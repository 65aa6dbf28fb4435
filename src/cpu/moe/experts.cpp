#include "cpu/moe/experts.h"

#include <algorithm>

#include "cpu/gemm/selection.h"
#include "cpu/moe/projections.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

/// One call. Each round sorts its slots by expert, computes the hidden rows, projects them down
/// and hands each token's outputs on. Only the middle two are costly, and no barrier parts them.
class ExpertsRun {
 public:
  explicit ExpertsRun(const ExpertsCall& call)
      : call_(call),
        ids_(team_, call.ids, call.up.size(0)),
        input_weights_(call.input_weights),
        inward_(call, team_.settings()),
        down_(call.options.down_scale, call.options.down_bias),
        gating_(gating_of(call.options)),
        hidden_size_(call.x.size(1)),
        width_(call.up.size(1)),
        hidden_(select_gemm(call.down.storage(), call.x.dtype(), team_.settings()), width_) {}

  void run(const TokenSink& sink) {
    const int64_t tokens = call_.x.size(0);
    const int64_t top_k = ids_.top_k();
    const int64_t token_bytes =
        inward_.row_bytes() + top_k * (hidden_.stride + 4 * output_stride(hidden_size_));
    const int64_t round =
        tokens_per_round(tokens, token_bytes + top_k * SortedSlots::kBytesPerSlot);

    Scratch::Frame workspace(team_.scratch());
    hidden_.data = inward_.place(workspace.take(round * token_bytes), round);
    outputs_ = {reinterpret_cast<float*>(hidden_.row(round * top_k)), output_stride(hidden_size_)};

    for (int64_t first = 0; first < tokens; first += round) {
      tokens_ = {first, std::min(first + round, tokens)};
      Scratch::Frame frame(team_.scratch());
      const SortedSlots slots(team_, frame, ids_, tokens_);
      for_chunks(team_, tokens_.size(), hidden_size_,
                 [&](Range rows, Team& alone) { inward_.prepare(alone, rows, first); });
      run_batches(frame, slots);
      deliver(slots, sink);
    }
  }

 private:
  void run_batches(Scratch::Frame& frame, const SortedSlots& slots) {
    const Batches& batches = slots.batches;
    const int64_t projections = call_.gate.defined() ? 2 : 1;
    // A task prepares its own part of the hidden rows, so that must be whole units of their form.
    const auto first = cut_tasks(frame, batches, width_, projections * hidden_size_, team_.size(),
                                 hidden_.kernel.input.unit_values, hidden_size_ * width_);
    const auto second = cut_tasks(frame, batches, hidden_size_, width_, team_.size());
    run_chained(
        team_, batches,
        is_brief(batches, (projections + 1) * padded(hidden_size_) * padded(width_)), first,
        [&](Team& alone, const Batch& batch, Range rows) {
          compute_hidden(alone, slots.of(batch.tokens), batch, rows);
        },
        second,
        [&](Team& alone, const Batch& batch, Range rows) { project_down(alone, batch, rows); });
  }

  void compute_hidden(Team& team, std::span<const int64_t> slots, const Batch& batch,
                      Range rows) const {
    Scratch::Frame frame(team.scratch());
    const float* weights = weights_of_slots(frame, input_weights_, tokens_.begin, slots);
    const Sums sums =
        inward_.project(team, frame, {batch.expert, slots, ids_.top_k(), weights}, rows);
    const int64_t real_rows = std::min(rows.end, width_) - rows.begin;
    for (int64_t index = 0; index < std::ssize(slots); ++index) {
      const float* gate_row = call_.gate.defined() ? sums.row(index) : nullptr;
      float* up_row = sums.row(index) + rows.size();
      row_kernels().activate(gating_, gate_row, up_row, rows.size());
      std::fill(up_row + real_rows, up_row + rows.size(), 0.0F);
      hidden_.write(batch.tokens.begin + index, rows, up_row);
    }
  }

  void project_down(Team& team, const Batch& batch, Range rows) const {
    const Range places = batch.tokens;
    const Sums sums{outputs_.row(places.begin) + rows.begin, outputs_.stride};
    Scratch::Frame frame(team.scratch());
    hidden_.multiply_by(
        team, Matrix(call_.down, batch.expert), rows, places.size(),
        [&](int64_t index) { return places.begin + index; }, sums,
        down_.factors(frame, batch.expert, places.size()));
    down_.add_bias(team, batch.expert, rows, places.size(), sums);
  }

  void deliver(const SortedSlots& slots, const TokenSink& sink) {
    const int64_t top_k = ids_.top_k();
    for_chunks(team_, tokens_.size(), top_k * hidden_size_, [&](Range tokens, Team& alone) {
      Scratch::Frame frame(alone.scratch());
      auto* outputs = frame.take<const float*>(top_k);
      for (int64_t token = tokens.begin; token < tokens.end; ++token) {
        for (int64_t choice = 0; choice < top_k; ++choice) {
          const int64_t place = slots.place_of[token * top_k + choice];
          outputs[choice] = place < 0 ? nullptr : outputs_.row(place);
        }
        sink(alone, tokens_.begin + token, outputs);
      }
    });
  }

  const ExpertsCall& call_;
  Team team_;
  ExpertIds ids_;
  FloatRows input_weights_;
  GateAndUp inward_;  // by token
  Affine down_;
  Gating gating_;
  int64_t hidden_size_;
  int64_t width_;
  PreparedRows hidden_;  // by place
  Sums outputs_{};       // by place
  Range tokens_;         // of the current round
};

}  // namespace

void run_experts(const ExpertsCall& call, const TokenSink& sink) {
  if (call.x.size(0) > 0) ExpertsRun(call).run(sink);
}

}  // namespace moemesh::cpu
