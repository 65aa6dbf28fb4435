#include "cpu/moe/experts.h"

#include <algorithm>

#include "cpu/gemm/selection.h"
#include "cpu/moe/projections.h"
#include "cpu/moe/slots.h"

namespace moemesh::cpu {
namespace {

/// Each round sorts its slots by expert, computes the hidden rows, projects them down and hands
/// each token's outputs on. Only the middle two are costly, and no barrier parts them.
class Experts {
 public:
  Experts(Plan& plan, ExpertsCall call, TokenSink sink)
      : call_(std::move(call)),
        sink_(std::move(sink)),
        ids_(plan, call_.ids, call_.up.size(0)),
        input_weights_(call_.input_weights),
        inward_(call_, plan.arithmetic()),
        down_(call_.options.down_scale, call_.options.down_bias),
        gating_(gating_of(call_.options)),
        hidden_size_(call_.x.size(1)),
        width_(call_.up.size(1)),
        hidden_(select_gemm(call_.down.storage(), call_.x.dtype(), plan.arithmetic()), width_,
                plan.arithmetic()) {
    const int64_t tokens = call_.x.size(0);
    const int64_t top_k = ids_.top_k();
    const int64_t slot_bytes =
        hidden_.stride + 4 * output_stride(hidden_size_) + SortedSlots::kBytesPerSlot;
    const int64_t round = tokens_per_round(tokens, inward_.row_bytes() + top_k * slot_bytes);
    inward_.reserve(plan, round);
    hidden_.reserve(plan, round * top_k);
    outputs_ = SumRows(plan, round * top_k, output_stride(hidden_size_));
    for (int64_t first = 0; first < tokens; first += round) {
      plan_round(plan, {first, std::min(first + round, tokens)});
    }
  }

 private:
  void plan_round(Plan& plan, Range tokens) const {
    const Plan::Frame frame(plan);
    const auto& slots = plan.keep<SortedSlots>(plan, ids_, tokens);
    plan.chunks(tokens.size(), hidden_size_, [this, tokens](Range rows, Scratch& scratch) {
      inward_.prepare(scratch, rows, tokens.begin);
    });
    const int64_t projections = call_.gate.defined() ? 2 : 1;
    // A task prepares its own part of the hidden rows, so that must be whole units of their form.
    plan_two_products(
        plan, slots.batches, {width_, projections * hidden_size_, hidden_.kernel.input.unit_values},
        [this, &slots](Scratch& scratch, const Batch& batch, Range rows) {
          compute_hidden(scratch, slots, batch, rows);
        },
        {hidden_size_, width_},
        [this](Scratch& scratch, const Batch& batch, Range rows) {
          project_down(scratch, batch, rows);
        });
    plan_delivery(plan, slots);
  }

  /// The outputs lie in many cores' caches, so a few tokens' are cut by column too.
  void plan_delivery(Plan& plan, const SortedSlots& slots) const {
    constexpr int64_t kLeastPartValues = 2 << 10;
    const int64_t tokens = slots.tokens.size();
    const int64_t values = ids_.top_k() * hidden_size_;
    const int64_t parts =
        std::max<int64_t>(std::min(plan.threads() / tokens, values / kLeastPartValues), 1);
    const int64_t width = padded(ceil_div(hidden_size_, parts));
    if (parts == 1) {
      return plan.chunks(tokens, values, [this, &slots](Range rows, Scratch& scratch) {
        deliver(scratch, slots, rows, {0, hidden_size_});
      });
    }
    plan.stage({tokens * ceil_div(hidden_size_, width)},
               [this, &slots, tokens, width](int64_t task, Worker& worker) {
                 const int64_t first = task / tokens * width;
                 deliver(worker.scratch(), slots, {task % tokens, task % tokens + 1},
                         {first, std::min(first + width, hidden_size_)});
               });
  }

  void compute_hidden(Scratch& scratch, const SortedSlots& sorted, const Batch& batch,
                      Range rows) const {
    const std::span<const int64_t> slots = sorted.of(batch.tokens);
    Scratch::Frame frame(scratch);
    const float* weights = weights_of_slots(frame, input_weights_, sorted.tokens.begin, slots);
    const Sums sums = inward_.project(frame, {batch.expert, slots, ids_.top_k(), weights}, rows);
    const int64_t real_rows = std::min(rows.end, width_) - rows.begin;
    for (int64_t index = 0; index < std::ssize(slots); ++index) {
      const float* gate_row = call_.gate.defined() ? sums.row(index) : nullptr;
      float* up_row = sums.row(index) + rows.size();
      row_kernels().activate(gating_, gate_row, up_row, rows.size());
      std::fill(up_row + real_rows, up_row + rows.size(), 0.0F);
      hidden_.write(batch.tokens.begin + index, rows, up_row);
    }
  }

  void project_down(Scratch& scratch, const Batch& batch, Range rows) const {
    const Range places = batch.tokens;
    const Sums sums = outputs_.from(places.begin, rows.begin);
    Scratch::Frame frame(scratch);
    hidden_.multiply_by(
        scratch, Matrix(call_.down, batch.expert), rows, places.size(),
        [&](int64_t index) { return places.begin + index; }, sums,
        down_.factors(frame, batch.expert, places.size()));
    down_.add_bias(scratch, batch.expert, rows, places.size(), sums);
  }

  void deliver(Scratch& scratch, const SortedSlots& slots, Range tokens, Range cols) const {
    const int64_t top_k = ids_.top_k();
    Scratch::Frame frame(scratch);
    auto* outputs = frame.take<const float*>(top_k);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t choice = 0; choice < top_k; ++choice) {
        const int64_t place = slots.place_of[token * top_k + choice];
        outputs[choice] = place < 0 ? nullptr : outputs_.row(place) + cols.begin;
      }
      sink_(scratch, slots.tokens.begin + token, cols, outputs);
    }
  }

  ExpertsCall call_;
  TokenSink sink_;
  ExpertIds ids_;
  FloatRows input_weights_;
  GateAndUp inward_;  // by token
  Affine down_;
  Gating gating_;
  int64_t hidden_size_;
  int64_t width_;
  PreparedRows hidden_;  // by place
  SumRows outputs_;      // by place
};

}  // namespace

void plan_experts(Plan& plan, const ExpertsCall& call, TokenSink sink) {
  if (call.x.size(0) > 0) plan.keep<Experts>(plan, call, std::move(sink));
}

}  // namespace moemesh::cpu
