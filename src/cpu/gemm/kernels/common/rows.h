#pragma once

#include "cpu/gemm/kernels/common/repack.h"
#include "cpu/gemm/kernels/common/vectors.h"

// The loops of RowKernels.
namespace moemesh::cpu {

template <class S>
void row_from_float16(const std::byte* values, int64_t count, float* out) {
  for (int64_t index = 0; index < count; index += S::kLanes) {
    store(out + index, S::from_float16(load<typename S::Halves>(values + 2 * index)));
  }
}

template <class S>
void row_from_bfloat16(const std::byte* values, int64_t count, float* out) {
  for (int64_t index = 0; index < count; index += S::kLanes) {
    store(out + index, S::load_halves(values + 2 * index) << 16);
  }
}

template <class S>
void row_to_float16(const float* values, int64_t count, std::byte* out) {
  for (int64_t index = 0; index < count; index += S::kLanes) {
    store(out + 2 * index, S::to_float16(load<typename S::Floats>(values + index)));
  }
}

template <class S>
void row_to_bfloat16(const float* values, int64_t count, std::byte* out) {
  for (int64_t index = 0; index < count; index += S::kLanes) {
    store(out + 2 * index,
          low_halves<S>(round_to_bfloat16<S>(load<typename S::Floats>(values + index))));
  }
}

/// 1 / (1 + e^-z), to about 3e-7 relative.
template <class S>
MOEMESH_INLINE typename S::Floats sigmoid(typename S::Floats z) {
  using Floats = typename S::Floats;
  constexpr float kLimit = 87;  // e^87 still has a normal reciprocal
  constexpr float kRounder = 0x1.8p23F;
  Floats x = z < -kLimit ? splat<Floats>(kLimit) : -z;
  x = x < -kLimit ? splat<Floats>(-kLimit) : x;
  // e^x = 2^n * e^r with |r| <= ln(2) / 2; ln(2) is split so that n * its head is exact.
  const Floats shifted = S::fma(x, splat<Floats>(1.44269504F), splat<Floats>(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r =
      S::fma(n, splat<Floats>(-1.42860682e-6F), S::fma(n, splat<Floats>(-0x1.62e4p-1F), x));
  constexpr float kTaylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  auto series = splat<Floats>(1.0F / 720);
  MOEMESH_UNROLL
  for (const float term : kTaylor) series = S::fma(series, r, splat<Floats>(term));
  const auto power = as<Floats>((as<typename S::Words>(shifted) + 127U) << 23);
  return z < -kLimit ? Floats{} : 1.0F / S::fma(series, power, splat<Floats>(1.0F));
}

/// The steps of the experts' activation. Comparisons are written so that NaN passes through them.
template <class S>
struct GatingSteps {
  using Floats = typename S::Floats;
  // 0.5 * (1 + tanh(t)) is sigmoid(2t), and GELU's 2t has these coefficients.
  static constexpr float kGeluLinear = 1.59576912F;
  static constexpr float kGeluCubic = 0.0713548163F;

  Gating how;

  [[nodiscard]] MOEMESH_INLINE Floats capped(Floats values) const {
    return values > how.clamp ? splat<Floats>(how.clamp) : values;
  }
  [[nodiscard]] MOEMESH_INLINE Floats linear(Floats up) const {
    return (up < -how.clamp ? splat<Floats>(-how.clamp) : capped(up)) + how.up_offset;
  }
  /// What multiplies `g` in the nonlinearity.
  [[nodiscard]] MOEMESH_INLINE Floats share(Floats g) const {
    if (how.function == Nonlinearity::SquaredRelu) return g;
    return sigmoid<S>((how.function == Nonlinearity::Silu ? splat<Floats>(how.alpha)
                                                          : kGeluLinear + kGeluCubic * g * g) *
                      g);
  }
  [[nodiscard]] MOEMESH_INLINE Floats value(Floats g, Floats share) const {
    if (how.function == Nonlinearity::SquaredRelu) return g < 0.0F ? Floats{} : g * g;
    return g * share;
  }
  [[nodiscard]] MOEMESH_INLINE Floats slope(Floats g, Floats share) const {
    if (how.function == Nonlinearity::SquaredRelu) return g < 0.0F ? Floats{} : g + g;
    const Floats inner = how.function == Nonlinearity::Silu ? splat<Floats>(how.alpha)
                                                            : kGeluLinear + 3 * kGeluCubic * g * g;
    // Where the sigmoid is flat, the other factors may have overflowed.
    const Floats bend = share * (1.0F - share);
    return bend > 0.0F ? S::fma(bend * g, inner, share) : share;
  }
};

template <class S>
void activate(const Gating& gating, const float* gate, float* up, int64_t count) {
  using Floats = typename S::Floats;
  const GatingSteps<S> steps{gating};
  for (int64_t index = 0; index < count; index += S::kLanes) {
    const Floats linear = steps.linear(load<Floats>(up + index));
    const Floats g = gate != nullptr ? steps.capped(load<Floats>(gate + index)) : linear;
    const Floats result = steps.value(g, steps.share(g));
    store(up + index, gate != nullptr ? result * linear : result);
  }
}

template <class S>
void activate_grad(const Gating& gating, float* gate, float* up, const float* hidden_grad,
                   int64_t count, float* hidden) {
  using Floats = typename S::Floats;
  const GatingSteps<S> steps{gating};
  const float limit = gating.clamp;
  for (int64_t index = 0; index < count; index += S::kLanes) {
    const auto given_up = load<Floats>(up + index);
    const auto given_gate = gate != nullptr ? load<Floats>(gate + index) : Floats{};
    const Floats linear = steps.linear(given_up);
    const Floats g = gate != nullptr ? steps.capped(given_gate) : linear;
    const Floats share = steps.share(g);
    const Floats result = steps.value(g, share);
    const auto result_grad = load<Floats>(hidden_grad + index);
    const Floats g_grad = result_grad * steps.slope(g, share);
    const Floats linear_grad = gate != nullptr ? result_grad * result : g_grad;
    store(hidden + index, gate != nullptr ? result * linear : result);
    store(up + index, (given_up > limit) | (given_up < -limit) ? Floats{} : linear_grad);
    if (gate != nullptr) store(gate + index, given_gate > limit ? Floats{} : g_grad * linear);
  }
}

template <class S>
float dot_rows(const float* left, const float* right, int64_t count) {
  using Floats = typename S::Floats;
  Floats sums[2] = {};
  for (int64_t index = 0; index < count; index += 2 * S::kLanes) {
    MOEMESH_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t first = index + half * S::kLanes;
      sums[half] = S::fma(load<Floats>(left + first), load<Floats>(right + first), sums[half]);
    }
  }
  const Floats both = sums[0] + sums[1];
  float total = 0;
  MOEMESH_UNROLL
  for (int lane = 0; lane < S::kLanes; ++lane) total += both[lane];
  return total;
}

template <class S>
void add_scaled(const float* values, float weight, int64_t count, float* sums) {
  using Floats = typename S::Floats;
  for (int64_t index = 0; index < count; index += S::kLanes) {
    store(sums + index, load<Floats>(sums + index) + load<Floats>(values + index) * weight);
  }
}

template <class S>
bool scale_row(float factor, int64_t count, float* values) {
  using Floats = typename S::Floats;
  typename S::Words special{};
  for (int64_t index = 0; index < count; index += S::kLanes) {
    const Floats scaled = load<Floats>(values + index) * factor;
    if (factor != 1) store(values + index, scaled);
    // Only an exponent of all ones carries into the sign.
    special |= (as<typename S::Words>(scaled) & 0x7f800000U) + 0x00800000U;
  }
  uint32_t any = 0;
  MOEMESH_UNROLL
  for (int lane = 0; lane < S::kLanes; ++lane) any |= special[lane];
  return any >> 31 == 0;
}

template <class S>
bool shrink_float32(std::byte* prepared, int64_t count) {
  return scale_row<S>(kShrinkFactor, count, reinterpret_cast<float*>(prepared));
}

template <class S>
bool shrink_bfloat16(std::byte* prepared, int64_t count) {
  bool finite = true;
  for (int64_t first = 0; first < count; first += kDepthUnit) {
    float unit[kDepthUnit];
    row_from_bfloat16<S>(prepared + 2 * first, kDepthUnit, unit);
    finite &= scale_row<S>(kShrinkFactor, kDepthUnit, unit);
    row_to_bfloat16<S>(unit, kDepthUnit, prepared + 2 * first);
  }
  return finite;
}

template <class S>
int32_t read_streams(const std::byte* bytes, int64_t count, int streams) {
  using Ints = typename S::Ints;
  constexpr int kLookahead = 4096;
  const int64_t length = count / streams / 64 * 64;
  Ints seen{};
  for (int64_t offset = 0; offset < length; offset += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      const std::byte* line = bytes + stream * length + offset;
      if (offset + kLookahead < length) __builtin_prefetch(line + kLookahead, 0, 2);
      MOEMESH_UNROLL
      for (int byte = 0; byte < 64; byte += 4 * S::kLanes) seen |= load<Ints>(line + byte);
    }
  }
  int32_t result = 0;
  for (int lane = 0; lane < S::kLanes; ++lane) result |= seen[lane];
  return result;
}

template <class S>
inline constexpr RowKernels kRowKernels = {
    .from_float16 = row_from_float16<S>,
    .from_bfloat16 = row_from_bfloat16<S>,
    .to_float16 = row_to_float16<S>,
    .to_bfloat16 = row_to_bfloat16<S>,
    .activate = activate<S>,
    .activate_grad = activate_grad<S>,
    .dot = dot_rows<S>,
    .add_scaled = add_scaled<S>,
    .scale = scale_row<S>,
    .transpose_scales = transpose_scales<S>,
    .read = read_streams<S>,
};

}  // namespace moemesh::cpu
