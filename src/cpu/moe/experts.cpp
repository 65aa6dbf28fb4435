#include "cpu/moe/experts.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>

#include "cpu/gemm/prepared.h"
#include "cpu/gemm/selection.h"
#include "cpu/moe/slots.h"
#include "cpu/runtime/thread_pool.h"

namespace moemesh::cpu {
namespace {

Gating gating_of(const ExpertOptions& options) {
  Nonlinearity function = Nonlinearity::Silu;
  if (options.activation == Activation::GeluTanh) function = Nonlinearity::GeluTanh;
  if (options.activation == Activation::Relu2) function = Nonlinearity::SquaredRelu;
  return {
      .function = function,
      .alpha = static_cast<float>(options.alpha),
      .clamp = static_cast<float>(options.clamp.value_or(std::numeric_limits<float>::infinity())),
      .up_offset = static_cast<float>(options.up_offset)};
}

/// Gate and up as one matrix, if their rows alternate. Apart, each would read all of the memory.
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

void add_bias(Team& team, const FloatRows& bias, int64_t expert, Range cols, float* values) {
  if (!bias.present()) return;
  Scratch::Frame frame(team.scratch());
  auto* row = frame.take<float>(cols.size());
  bias.read(expert, cols.begin, std::min(cols.end, bias.cols()) - cols.begin, row);
  row_kernels().add_scaled(row, 1.0F, cols.size(), values);
}

/// What one of gate, up and down has beside its matrices.
struct Affine {
  FloatRows scale;
  FloatRows bias;
};

/// One call. Each round sorts its slots by expert, computes the hidden rows, projects them down
/// and hands each token's outputs on. Only the middle two are costly, and no barrier parts them.
class ExpertsRun {
 public:
  explicit ExpertsRun(const ExpertsCall& call)
      : call_(call),
        ids_(team_, call.ids, call.up.size(0)),
        x_(call.x),
        input_weights_(call.input_weights),
        gate_{FloatRows(call.options.gate_scale), FloatRows(call.options.gate_bias)},
        up_{FloatRows(call.options.up_scale), FloatRows(call.options.up_bias)},
        down_{FloatRows(call.options.down_scale), FloatRows(call.options.down_bias)},
        gating_(gating_of(call.options)),
        hidden_size_(call.x.size(1)),
        width_(call.up.size(1)),
        up_input_(kernel_for(call.up), hidden_size_),
        gate_input_(kernel_for(call.gate.defined() ? call.gate : call.up), hidden_size_),
        hidden_(kernel_for(call.down), width_) {}

  void run(const TokenSink& sink) {
    const int64_t tokens = call_.x.size(0);
    const int64_t top_k = ids_.top_k();
    const bool shares_input = gate_input_.kernel.input.prepare == up_input_.kernel.input.prepare;
    const int64_t token_bytes = up_input_.stride + (shares_input ? 0 : gate_input_.stride) +
                                top_k * (hidden_.stride + 4 * output_stride(hidden_size_));
    const int64_t round =
        tokens_per_round(tokens, token_bytes + top_k * SortedSlots::kBytesPerSlot);

    Scratch::Frame workspace(team_.scratch());
    up_input_.data = workspace.take(round * token_bytes);
    gate_input_.data = shares_input ? up_input_.data : up_input_.row(round);
    hidden_.data = gate_input_.row(round);
    outputs_ = {reinterpret_cast<float*>(hidden_.row(round * top_k)), output_stride(hidden_size_)};

    for (int64_t first = 0; first < tokens; first += round) {
      tokens_ = {first, std::min(first + round, tokens)};
      Scratch::Frame frame(team_.scratch());
      const SortedSlots slots(team_, frame, ids_, tokens_);
      prepare_inputs();
      run_batches(frame, slots);
      deliver(slots, sink);
    }
  }

 private:
  [[nodiscard]] const GemmKernel& kernel_for(const Tensor& weight) const {
    return select_gemm(weight.storage(), call_.x.dtype(), team_.settings());
  }

  void prepare_inputs() {
    for_chunks(team_, tokens_.size(), hidden_size_, [&](Range rows, Team& alone) {
      up_input_.fill(alone, rows, x_, tokens_.begin);
      if (gate_input_.data != up_input_.data) gate_input_.fill(alone, rows, x_, tokens_.begin);
    });
  }

  void run_batches(Scratch::Frame& frame, const SortedSlots& slots) {
    const Batches& batches = slots.batches;
    const int64_t projections = call_.gate.defined() ? 2 : 1;
    // A task prepares its own part of the hidden rows, so that must be whole units of their form.
    const auto first = cut_tasks(frame, batches, width_, projections * hidden_size_, team_.size(),
                                 hidden_.kernel.input.unit_values, hidden_size_ * width_);
    const auto second = cut_tasks(frame, batches, hidden_size_, width_, team_.size());
    auto* unfinished = frame.take<std::atomic<int>>(batches.most);
    std::uninitialized_value_construct_n(unfinished, batches.list.size());
    for (const Task& task : first) {
      std::atomic<int>& tasks = unfinished[task.batch];
      tasks.store(tasks.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }

    // Tasks start in order, so whatever a down task waits for is already running.
    const auto run_task = [&](int64_t index, Team& alone) {
      if (index < std::ssize(first)) {
        const Task& task = first[index];
        const auto count_down = [](std::atomic<int>* counter) { --*counter; };
        const std::unique_ptr<std::atomic<int>, decltype(count_down)> even_on_error(
            &unfinished[task.batch]);
        compute_hidden(alone, slots, batches.list[task.batch], task.rows);
      } else {
        const Task& task = second[index - std::ssize(first)];
        wait_until_zero(unfinished[task.batch]);
        project_down(alone, batches.list[task.batch], task.rows);
      }
    };
    team_.for_each(std::ssize(first) + std::ssize(second), run_task,
                   is_brief(batches, (projections + 1) * padded(hidden_size_) * padded(width_)));
  }

  /// What multiplies each of a batch's projections, or null for nothing. The projections are
  /// linear, so weighting them is weighting their input; `slots` is null where that is not done.
  const float* factors(Scratch::Frame& frame, const Affine& affine, const Batch& batch,
                       const SortedSlots* slots) const {
    const bool weighs = slots != nullptr && input_weights_.present();
    if (!weighs && !affine.scale.present()) return nullptr;
    auto* values = frame.take<float>(batch.tokens.size());
    const float scale = affine.scale.present() ? affine.scale.at(0, batch.expert) : 1;
    for (int64_t index = 0; index < batch.tokens.size(); ++index) {
      values[index] = scale;
      if (!weighs) continue;
      const int64_t slot = slots->slot_at[batch.tokens.begin + index];
      values[index] *= input_weights_.at(tokens_.begin + slot / ids_.top_k(), slot % ids_.top_k());
    }
    return values;
  }

  void compute_hidden(Team& team, const SortedSlots& slots, const Batch& batch, Range rows) const {
    const int64_t count = batch.tokens.size();
    const auto token_of = [&](int64_t index) {
      return slots.slot_at[batch.tokens.begin + index] / ids_.top_k();
    };

    // Each row of sums holds gate, then up; one more row is room to part interleaved ones.
    Scratch::Frame frame(team.scratch());
    const int64_t stride = output_stride(2 * rows.size());
    const Sums sums{take_task_sums(frame, (count + 1) * stride), stride};
    const Matrix up(call_.up, batch.expert);
    std::optional<Matrix> both;
    if (call_.gate.defined()) {
      const Matrix gate(call_.gate, batch.expert);
      if (!gate_.scale.present() && !up_.scale.present()) both = interleaved(gate, up);
      if (!both) {
        gate_input_.multiply_by(team, gate, rows, count, token_of, sums,
                                factors(frame, gate_, batch, &slots));
      }
    }
    const float* up_factors = factors(frame, up_, batch, &slots);
    if (both) {
      const Range pairs{2 * rows.begin, std::min(2 * rows.end, padded(both->rows))};
      up_input_.multiply_by(team, *both, pairs, count, token_of, sums, up_factors);
    } else {
      up_input_.multiply_by(team, up, rows, count, token_of, sums.from_column(rows.size()),
                            up_factors);
    }

    const int64_t real_rows = std::min(rows.end, width_) - rows.begin;
    for (int64_t index = 0; index < count; ++index) {
      const float* computed = sums.row(index);
      float* gate_row = sums.row(both ? count : index);
      float* up_row = gate_row + rows.size();
      for (int64_t col = 0; both && col < real_rows; ++col) {
        gate_row[col] = computed[2 * col];
        up_row[col] = computed[2 * col + 1];
      }
      add_bias(team, gate_.bias, batch.expert, rows, gate_row);
      add_bias(team, up_.bias, batch.expert, rows, up_row);
      row_kernels().activate(gating_, call_.gate.defined() ? gate_row : nullptr, up_row,
                             rows.size());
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
        factors(frame, down_, batch, nullptr));
    for (int64_t index = 0; down_.bias.present() && index < places.size(); ++index) {
      add_bias(team, down_.bias, batch.expert, rows, sums.row(index));
    }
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
  FloatRows x_;
  FloatRows input_weights_;
  Affine gate_;
  Affine up_;
  Affine down_;
  Gating gating_;
  int64_t hidden_size_;
  int64_t width_;
  PreparedRows up_input_;    // by token
  PreparedRows gate_input_;  // the same memory, unless the formats want different forms
  PreparedRows hidden_;      // by place
  Sums outputs_{};           // by place
  Range tokens_;             // of the current round
};

}  // namespace

void run_experts(const ExpertsCall& call, const TokenSink& sink) {
  if (call.x.size(0) > 0) ExpertsRun(call).run(sink);
}

}  // namespace moemesh::cpu
