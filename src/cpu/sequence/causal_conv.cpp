#include <algorithm>
#include <limits>

#include "core/registry.h"
#include "cpu/gemm/selection.h"
#include "cpu/sequence/tables.h"

namespace moemesh::cpu {
namespace {

/// A task takes some channels of all sequences. Its taps and inputs lie tap by tap.
class Convolution {
 public:
  Convolution(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& state,
              const StateRows& rows, bool silu, const Tensor& y, const Tensor& new_state)
      : x_(x),
        y_(y),
        weight_(as_floats(plan, weight).unsqueeze(0)),
        state_(new_state),
        places_(plan, state, rows, x.size(0), new_state),
        sequences_(x.size(0)),
        tokens_(x.size(1)),
        taps_(weight.size(1)),
        has_silu_(silu) {
    plan.stage({ceil_div(x_.cols(), kChannels), x.numel() < 2 * kChannels},
               [this](int64_t task, Worker& worker) {
                 run({task * kChannels, std::min((task + 1) * kChannels, x_.cols())}, worker);
               });
  }

 private:
  static constexpr int64_t kChannels = 512;

  /// A plan's float32 [rows, channels, taps].
  struct Taps {
    explicit Taps(const Tensor& tensor)
        : data(Indirect::address_of(tensor)), strides(tensor.byte_strides()) {}

    template <bool IsWrite>
    void transfer(int64_t row, Range channels, int64_t tap, float* values) const {
      std::byte* place =
          data.get() + row * strides[0] + channels.begin * strides[1] + tap * strides[2];
      const int64_t step = strides[1];
      for (int64_t index = 0; index < channels.size(); ++index, place += step) {
        IsWrite ? std::memcpy(place, values + index, sizeof(float))
                : std::memcpy(values + index, place, sizeof(float));
      }
    }

    Address<> data;
    Dims strides;
  };

  static Tensor as_floats(Plan& plan, const Tensor& weight) {
    if (weight.dtype() == DType::Float32) return weight;
    Tensor floats = plan.tensor(weight.shape(), DType::Float32);
    plan.copy(floats, weight);
    return floats;
  }

  void run(Range channels, Worker& worker) const {
    constexpr Gating kSilu{Nonlinearity::Silu, 1, std::numeric_limits<float>::infinity(), -0.0F};
    const int64_t width = padded(channels.size());
    Scratch::Frame frame(worker.scratch());
    // The weights, each sequence's ring of inputs, and the sums.
    const auto memory = frame.span<float>(((1 + sequences_) * taps_ + 1) * width);
    if (width != channels.size()) std::ranges::fill(memory, 0.0F);
    const auto input = [&](int64_t sequence, int64_t place) {
      return &memory[((1 + sequence) * taps_ + place % taps_) * width];
    };
    float* sums = memory.last(width).data();
    for (int64_t tap = 0; tap < taps_; ++tap) {
      weight_.transfer<false>(0, channels, tap, &memory[tap * width]);
      for (int64_t sequence = 0; tap + 1 < taps_ && sequence < sequences_; ++sequence) {
        state_.transfer<false>(places_.source(sequence), channels, tap, input(sequence, tap));
      }
    }
    for (int64_t sequence = 0; sequence < sequences_; ++sequence) {
      worker.poll();
      for (int64_t token = 0;; ++token) {
        const int64_t back = tokens_ - token;
        const bool is_kept = back < places_.snapshots() && (token > 0 || tokens_ == 0);
        const int64_t target = is_kept ? places_.target(back, sequence) : -1;
        for (int64_t tap = 0; target >= 0 && tap + 1 < taps_; ++tap) {
          state_.transfer<true>(target, channels, tap, input(sequence, token + tap));
        }
        if (token == tokens_) break;
        const int64_t row = sequence * tokens_ + token;
        x_.read(row, channels.begin, channels.size(), input(sequence, token + taps_ - 1));
        std::fill_n(sums, width, 0.0F);
        for (int64_t tap = 0; tap < taps_; ++tap) {
          sequence_kernels().add_products(&memory[tap * width], input(sequence, token + tap), width,
                                          sums);
        }
        if (has_silu_) row_kernels().activate(kSilu, nullptr, sums, width);
        y_.write(row, channels.begin, channels.size(), sums);
      }
    }
  }

  FloatRows x_;
  FloatRows y_;
  Taps weight_;
  Taps state_;
  StatePlaces places_;
  int64_t sequences_;
  int64_t tokens_;
  int64_t taps_;
  bool has_silu_;
};

void plan_causal_conv(Plan& plan, const Tensor& x, const Tensor& weight, const Tensor& state,
                      const StateRows& rows, bool silu, const Tensor& y, const Tensor& new_state) {
  plan.keep<Convolution>(plan, x, weight, state, rows, silu, y, new_state);
}

const RegisterKernel<kernel::CausalConv> kCausalConvKernel({.plan = plan_causal_conv});

}  // namespace
}  // namespace moemesh::cpu
