#include "cpu/experts.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "cpu/isa.h"
#include "cpu/prepared.h"
#include "cpu/slots.h"
#include "cpu/thread_pool.h"
#include "moemesh/runtime.h"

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

void add_bias(const FloatRows& bias, int64_t expert, Range cols, float* values) {
  if (!bias.present()) return;
  thread_local Scratch scratch;
  auto* row = scratch.reserve<float>(cols.size());
  bias.read(expert, cols.begin, std::min(cols.end, bias.cols()) - cols.begin, row);
  row_kernels().add_scaled(row, 1.0F, cols.size(), values);
}

/// One call. Each round sorts its slots by expert, computes the hidden rows, projects them down
/// and hands each token's outputs on. Only the middle two are costly, and no barrier parts them.
class ExpertsRun {
 public:
  explicit ExpertsRun(const ExpertsCall& call)
      : call_(call),
        ids_(call.ids, call.up.size(0)),
        x_(call.x),
        input_weights_(call.input_weights),
        gate_bias_(call.options.gate_bias),
        up_bias_(call.options.up_bias),
        down_bias_(call.options.down_bias),
        gating_(gating_of(call.options)),
        hidden_size_(call.x.size(1)),
        width_(call.up.size(1)),
        up_input_(select_gemm(call.up.dtype(), call.x.dtype()), hidden_size_),
        gate_input_(
            call.gate.defined() ? select_gemm(call.gate.dtype(), call.x.dtype()) : up_input_.kernel,
            hidden_size_),
        hidden_(select_gemm(call.down.dtype(), call.x.dtype()), width_) {}

  void run(const TokenSink& sink) {
    const int64_t tokens = call_.x.size(0);
    const int64_t top_k = ids_.top_k();
    const int64_t gate_bytes =
        gate_input_.kernel.prepare == up_input_.kernel.prepare ? 0 : gate_input_.stride;
    const int64_t token_bytes =
        up_input_.stride + gate_bytes + top_k * (hidden_.stride + 4 * output_stride(hidden_size_));
    constexpr int64_t kSortBytesPerSlot = 16;
    const int64_t round = tokens_per_round(tokens, token_bytes + top_k * kSortBytesPerSlot);

    Workspace workspace;
    up_input_.data = workspace.reserve(round * token_bytes);
    gate_input_.data = gate_bytes == 0 ? up_input_.data : up_input_.row(round);
    hidden_.data = gate_input_.row(round);
    outputs_ = reinterpret_cast<float*>(hidden_.row(round * top_k));

    for (int64_t first = 0; first < tokens; first += round) {
      tokens_ = {first, std::min(first + round, tokens)};
      const SortedSlots slots(ids_, tokens_, threads_);
      prepare_inputs();
      run_batches(slots);
      deliver(slots, sink);
    }
  }

 private:
  [[nodiscard]] float* output_row(int64_t place) const {
    return outputs_ + place * output_stride(hidden_size_);
  }

  void prepare_inputs() const {
    const Chunks chunks(tokens_.size(), hidden_size_, threads_);
    parallel_for(chunks.size(), [&](int64_t chunk) {
      up_input_.fill(chunks[chunk], x_, tokens_.begin);
      if (gate_input_.data != up_input_.data) gate_input_.fill(chunks[chunk], x_, tokens_.begin);
    });
  }

  void run_batches(const SortedSlots& slots) const {
    const int64_t projections = call_.gate.defined() ? 2 : 1;
    const auto first = cut_tasks(slots.batches, width_, projections * hidden_size_, threads_);
    const auto second = cut_tasks(slots.batches, hidden_size_, width_, threads_);
    std::vector<std::atomic<int>> unfinished(slots.batches.size());
    for (const Task& task : first) unfinished[task.batch].fetch_add(1, std::memory_order_relaxed);

    // Tasks start in order, so whatever a down task waits for is already running.
    parallel_for(std::ssize(first) + std::ssize(second), [&](int64_t index) {
      if (index < std::ssize(first)) {
        const Task& task = first[index];
        const auto count_down = [](std::atomic<int>* counter) { --*counter; };
        const std::unique_ptr<std::atomic<int>, decltype(count_down)> even_on_error(
            &unfinished[task.batch]);
        compute_hidden(slots, slots.batches[task.batch], task.rows);
      } else {
        const Task& task = second[index - std::ssize(first)];
        wait_until_zero(unfinished[task.batch]);
        project_down(slots.batches[task.batch], task.rows);
      }
    });
  }

  void compute_hidden(const SortedSlots& slots, const Batch& batch, Range rows) const {
    const int64_t count = batch.tokens.size();
    const int64_t top_k = ids_.top_k();
    const auto slot_of = [&](int64_t index) { return slots.slot_at[batch.tokens.begin + index]; };
    const auto token_of = [&](int64_t index) { return slot_of(index) / top_k; };

    // Each row of sums holds gate, then up; one more row is room to part interleaved ones.
    const int64_t stride = output_stride(2 * rows.size());
    thread_local Scratch scratch;
    auto* sums = scratch.reserve<float>((count + 1) * stride);
    const Matrix up(call_.up, batch.expert);
    std::optional<Matrix> both;
    if (call_.gate.defined()) {
      const Matrix gate(call_.gate, batch.expert);
      both = interleaved(gate, up);
      if (!both) gate_input_.multiply_by(gate, rows, count, token_of, sums, stride);
    }
    if (both) {
      const Range pairs{2 * rows.begin, std::min(2 * rows.end, padded(both->rows))};
      up_input_.multiply_by(*both, pairs, count, token_of, sums, stride);
    } else {
      up_input_.multiply_by(up, rows, count, token_of, sums + rows.size(), stride);
    }

    const int64_t real_rows = std::min(rows.end, width_) - rows.begin;
    for (int64_t index = 0; index < count; ++index) {
      const float* computed = sums + index * stride;
      float* gate_row = sums + (both ? count : index) * stride;
      float* up_row = gate_row + rows.size();
      for (int64_t col = 0; both && col < real_rows; ++col) {
        gate_row[col] = computed[2 * col];
        up_row[col] = computed[2 * col + 1];
      }
      const float factor =
          input_weights_.present()
              ? input_weights_.at(tokens_.begin + token_of(index), slot_of(index) % top_k)
              : 1.0F;
      activate_row(batch.expert, rows, factor, call_.gate.defined() ? gate_row : nullptr, up_row);
      std::fill(up_row + real_rows, up_row + rows.size(), 0.0F);
      hidden_.write(batch.tokens.begin + index, rows, up_row);
    }
  }

  void activate_row(int64_t expert, Range rows, float input_factor, float* gate, float* up) const {
    for (float* values : {gate, up}) {
      if (values == nullptr) continue;
      // The projections are linear, so weighting them is weighting their input.
      for (int64_t col = 0; input_factor != 1 && col < rows.size(); ++col)
        values[col] *= input_factor;
      add_bias(values == up ? up_bias_ : gate_bias_, expert, rows, values);
    }
    row_kernels().activate(gating_, gate, up, rows.size());
  }

  void project_down(const Batch& batch, Range rows) const {
    const Range places = batch.tokens;
    hidden_.multiply_by(
        Matrix(call_.down, batch.expert), rows, places.size(),
        [&](int64_t index) { return places.begin + index; }, output_row(places.begin) + rows.begin,
        output_stride(hidden_size_));
    for (int64_t place = places.begin; down_bias_.present() && place < places.end; ++place) {
      add_bias(down_bias_, batch.expert, rows, output_row(place) + rows.begin);
    }
  }

  void deliver(const SortedSlots& slots, const TokenSink& sink) const {
    const int64_t top_k = ids_.top_k();
    const Chunks chunks(tokens_.size(), top_k * hidden_size_, threads_);
    parallel_for(chunks.size(), [&](int64_t chunk) {
      std::vector<const float*> outputs(top_k);
      for (int64_t token = chunks[chunk].begin; token < chunks[chunk].end; ++token) {
        for (int64_t choice = 0; choice < top_k; ++choice) {
          const int64_t place = slots.place_of[token * top_k + choice];
          outputs[choice] = place < 0 ? nullptr : output_row(place);
        }
        sink(tokens_.begin + token, outputs.data());
      }
    });
  }

  const ExpertsCall& call_;
  ExpertIds ids_;
  FloatRows x_;
  FloatRows input_weights_;
  FloatRows gate_bias_;
  FloatRows up_bias_;
  FloatRows down_bias_;
  Gating gating_;
  int64_t hidden_size_;
  int64_t width_;
  int threads_ = num_threads();
  PreparedRows up_input_;     // by token
  PreparedRows gate_input_;   // the same memory, unless the formats want different forms
  PreparedRows hidden_;       // by place
  float* outputs_ = nullptr;  // by place
  Range tokens_;              // of the current round
};

}  // namespace

void run_experts(const ExpertsCall& call, const TokenSink& sink) {
  if (call.x.size(0) > 0) ExpertsRun(call).run(sink);
}

}  // namespace moemesh::cpu
