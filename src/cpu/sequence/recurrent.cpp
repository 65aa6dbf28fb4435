// gated_delta_net and ssm_scan, which are one recurrence with other gates.
#include <algorithm>
#include <cmath>

#include "core/registry.h"
#include "cpu/gemm/selection.h"
#include "cpu/sequence/tables.h"

namespace moemesh::cpu {
namespace {

/// The tensors are [S, T, heads, size], and the state [R, heads, rows, size].
struct Operands {
  Tensor queries, keys, values, y;
  bool is_tiled;
  float query_scale;
  bool corrects;
};

/// A task takes some rows of one head's state, for all sequences. `Gates` writes a token's decays,
/// and returns its gain.
template <class Gates>
class Recurrent {
 public:
  Recurrent(Plan& plan, const Operands& given, Gates gates, const Tensor& state,
            const StateRows& rows, const Tensor& new_state)
      : queries_(given.queries),
        keys_(given.keys),
        values_(given.values),
        y_(given.y),
        state_(new_state),
        gates_(std::move(gates)),
        places_(plan, state, rows, given.y.size(0), new_state),
        sequences_(given.y.size(0)),
        tokens_(given.y.size(1)),
        heads_(given.y.size(2)),
        key_heads_(given.keys.size(2)),
        is_tiled_(given.is_tiled),
        corrects_(given.corrects),
        query_scale_(given.query_scale),
        size_(padded(keys_.cols())),
        is_dense_(size_ == keys_.cols() && y_.cols() % kMostLanes == 0 &&
                  new_state.stride(3) == sizeof(float) &&
                  new_state.stride(2) == size_ * new_state.stride(3)) {
    if (heads_ * y_.cols() == 0) return;
    const int64_t part_rows =
        padded(ceil_div(y_.cols(), ceil_div(int64_t{4} * plan.threads(), heads_)));
    const int64_t parts = ceil_div(y_.cols(), part_rows);
    plan.stage({heads_ * parts, given.y.numel() * size_ < 1 << 15},
               [=, this](int64_t task, Worker& worker) {
                 const int64_t first = task % parts * part_rows;
                 run(task / parts, {first, std::min(first + part_rows, y_.cols())}, worker);
               });
  }

 private:
  static constexpr int64_t kChunkTokens = 32;

  /// The kernel's arrays for one chunk of tokens.
  struct Chunk {
    float *decays, *keys, *queries, *gains, *values, *scratch;
  };

  [[nodiscard]] int64_t state_row(int64_t slot, int64_t head, int64_t row) const {
    return (slot * heads_ + head) * y_.cols() + row;
  }

  /// Null unless the kernel can work on those rows where they lie.
  [[nodiscard]] float* in_place(int64_t slot, int64_t head, Range rows) const {
    if (!is_dense_ || slot < 0) return nullptr;
    std::byte* first = state_.address(state_row(slot, head, rows.begin), 0);
    return reinterpret_cast<uintptr_t>(first) % alignof(float) == 0
               ? reinterpret_cast<float*>(first)
               : nullptr;
  }

  void read_state(int64_t slot, int64_t head, Range rows, float* copy) const {
    for (int64_t row = rows.begin; row < rows.end; ++row, copy += size_) {
      state_.read(state_row(slot, head, row), 0, state_.cols(), copy);
    }
    std::fill_n(copy, (round_up(rows.size(), kMostLanes) - rows.size()) * size_, 0.0F);
  }

  void write_state(int64_t slot, int64_t head, Range rows, const float* state) const {
    if (slot < 0 || state == in_place(slot, head, rows)) return;
    for (int64_t row = rows.begin; row < rows.end; ++row, state += size_) {
      state_.write(state_row(slot, head, row), 0, state_.cols(), state);
    }
  }

  /// `tokens` count through all sequences.
  void advance(const Chunk& chunk, int64_t head, Range rows, Range tokens, const float* from,
               float* to) const {
    const int64_t key_head = is_tiled_ ? head % key_heads_ : head / (heads_ / key_heads_);
    const int64_t stride = padded(rows.size());
    for (int64_t place = 0; place < tokens.size(); ++place) {
      const int64_t token = tokens.begin + place;
      keys_.read(token * key_heads_ + key_head, 0, keys_.cols(), chunk.keys + place * size_);
      queries_.read(token * key_heads_ + key_head, 0, keys_.cols(), chunk.queries + place * size_);
      values_.read(token * heads_ + head, rows.begin, rows.size(), chunk.values + place * stride);
      chunk.gains[place] = gates_(token, head, std::span(chunk.decays + place * size_, size_));
    }
    sequence_kernels().recur({from, to, static_cast<int>(round_up(rows.size(), kMostLanes)),
                              static_cast<int>(size_), static_cast<int>(tokens.size()), corrects_,
                              chunk.decays, chunk.keys, chunk.queries, chunk.gains, chunk.values,
                              stride, chunk.scratch});
    row_kernels().scale(query_scale_, tokens.size() * stride, chunk.values);
    for (int64_t place = 0; place < tokens.size(); ++place) {
      y_.write((tokens.begin + place) * heads_ + head, rows.begin, rows.size(),
               chunk.values + place * stride);
    }
  }

  void run(int64_t head, Range rows, Worker& worker) const {
    Scratch::Frame frame(worker.scratch());
    const auto for_chunk = [&](int64_t each) {
      return frame.take<float>(std::min(tokens_, kChunkTokens) * each);
    };
    const Chunk chunk{for_chunk(size_),
                      for_chunk(size_),
                      for_chunk(size_),
                      for_chunk(1),
                      for_chunk(padded(rows.size())),
                      for_chunk(2 * size_ + kMostLanes)};
    const int64_t state_size = padded(rows.size()) * size_;
    const bool cross = places_.cross();
    auto* copies = frame.take<float>((cross ? sequences_ : 1) * state_size);
    for (int64_t sequence = 0; cross && sequence < sequences_; ++sequence) {
      read_state(places_.source(sequence), head, rows, copies + sequence * state_size);
    }
    for (int64_t sequence = 0; sequence < sequences_; ++sequence) {
      float* copy = copies + (cross ? sequence * state_size : 0);
      const float* from = cross ? copy : in_place(places_.source(sequence), head, rows);
      if (from == nullptr) read_state(places_.source(sequence), head, rows, copy);
      if (from == nullptr) from = copy;
      const int64_t last = places_.snapshots() > 0 ? places_.target(0, sequence) : -1;
      float* to = in_place(last, head, rows);
      if (to == nullptr) to = copy;
      for (int64_t done = 0; done < tokens_; from = to) {
        worker.poll();
        // A chunk ends wherever a state is kept.
        const int64_t count = std::clamp(tokens_ - places_.snapshots() + 1 - done, int64_t{1},
                                         std::min(kChunkTokens, tokens_ - done));
        const int64_t first = sequence * tokens_ + done;
        advance(chunk, head, rows, {first, first + count}, from, to);
        done += count;
        const int64_t back = tokens_ - done;
        if (back > 0 && back < places_.snapshots())
          write_state(places_.target(back, sequence), head, rows, to);
      }
      write_state(last, head, rows, from);
    }
  }

  FloatRows queries_;
  FloatRows keys_;
  FloatRows values_;
  FloatRows y_;
  FloatRows state_;
  Gates gates_;
  StatePlaces places_;
  int64_t sequences_;
  int64_t tokens_;
  int64_t heads_;
  int64_t key_heads_;
  bool is_tiled_;
  bool corrects_;
  float query_scale_;
  int64_t size_;
  bool is_dense_;
};

/// exp(factor * rates), from a row that has one rate, or one for each column.
void write_decays(const FloatRows& rates, int64_t row, float factor, std::span<float> decays) {
  if (rates.cols() == 1)
    return static_cast<void>(std::ranges::fill(decays, std::exp(factor * rates.at(row, 0))));
  rates.read(row, 0, rates.cols(), decays.data());
  for (float& decay : decays.first(rates.cols())) decay = std::exp(factor * decay);
}

void plan_gated_delta_net(Plan& plan, const Tensor& q, const Tensor& k, const Tensor& v,
                          const Tensor& g, const Tensor& beta, const Tensor& state,
                          const StateRows& rows, std::optional<float> scale, bool tiled,
                          const Tensor& y, const Tensor& new_state) {
  auto gates = [rates = FloatRows(g), gains = FloatRows(beta)](int64_t token, int64_t head,
                                                               std::span<float> decays) {
    write_decays(rates, token * gains.cols() + head, 1, decays);
    return gains.at(token, head);
  };
  const Operands operands{q, k, v, y, tiled, scale.value_or(1 / std::sqrt(q.size(3))), true};
  plan.keep<Recurrent<decltype(gates)>>(plan, operands, gates, state, rows, new_state);
}

void plan_ssm_scan(Plan& plan, const Tensor& x, const Tensor& dt, const Tensor& a, const Tensor& b,
                   const Tensor& c, const Tensor& state, const StateRows& rows, const Tensor& y,
                   const Tensor& new_state) {
  auto gates = [rates = FloatRows(a), steps = FloatRows(dt)](int64_t token, int64_t head,
                                                             std::span<float> decays) {
    const float step = softplus_of(steps.at(token, head));
    write_decays(rates, head, step, decays);
    return step;
  };
  plan.keep<Recurrent<decltype(gates)>>(plan, Operands{c, b, x, y, false, 1, false}, gates, state,
                                        rows, new_state);
}

const RegisterKernel<kernel::GatedDeltaNet> kGatedDeltaNetKernel({.plan = plan_gated_delta_net});
const RegisterKernel<kernel::SsmScan> kSsmScanKernel({.plan = plan_ssm_scan});

}  // namespace
}  // namespace moemesh::cpu
