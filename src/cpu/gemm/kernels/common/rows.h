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

template <class S>
struct WithSlope {
  typename S::Floats value;
  typename S::Floats slope;
};

/// limit * tanh(z / limit). Near 0 the sigmoid's form would cancel, so a series takes over.
template <class S>
MOEMESH_INLINE WithSlope<S> soft_limit(typename S::Floats z, float limit) {
  using Floats = typename S::Floats;
  const Floats t = z / limit;
  const Floats square = t * t;
  const Floats series =
      1.0F + square * (-1.0F / 3 +
                       square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835))));
  const Floats far = 2.0F * sigmoid<S>(t + t) - 1.0F;
  const Floats tanh = square < 0.09F ? t * series : far;
  return {square < 0.09F ? z * series : far * limit, 1.0F - tanh * tanh};
}

/// The experts' activation. Comparisons are written so that NaN passes through them. Slopes that
/// nothing reads are compiled away.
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

  [[nodiscard]] MOEMESH_INLINE WithSlope<S> linear(Floats up) const {
    if (how.function == Nonlinearity::Situ && how.clamp <= __FLT_MAX__) {
      const WithSlope<S> limited = soft_limit<S>(up, how.clamp);
      return {limited.value + how.up_offset, limited.slope};
    }
    return {(up < -how.clamp ? splat<Floats>(-how.clamp) : capped(up)) + how.up_offset,
            (up > how.clamp) | (up < -how.clamp) ? Floats{} : splat<Floats>(1.0F)};
  }

  [[nodiscard]] MOEMESH_INLINE WithSlope<S> nonlinear(Floats g) const {
    if (how.function == Nonlinearity::SquaredRelu) {
      return {g < 0.0F ? Floats{} : g * g, g < 0.0F ? Floats{} : g + g};
    }
    if (how.function == Nonlinearity::Situ) {
      const WithSlope<S> limited = soft_limit<S>(g, how.alpha);
      const Floats share = sigmoid<S>(g);
      return {limited.value * share, share * (limited.slope + limited.value * (1.0F - share))};
    }
    const bool is_gelu = how.function == Nonlinearity::GeluTanh;
    const Floats alpha = splat<Floats>(how.alpha);
    const Floats share = sigmoid<S>((is_gelu ? kGeluLinear + kGeluCubic * g * g : alpha) * g);
    const Floats inner = is_gelu ? kGeluLinear + 3 * kGeluCubic * g * g : alpha;
    // Where the sigmoid is flat, the other factors may have overflowed.
    const Floats bend = share * (1.0F - share);
    const Floats slope = bend > 0.0F ? S::fma(bend * g, inner, share) : share;
    if (how.function != Nonlinearity::CappedSilu) return {g * share, slope};
    return {capped(g * share), g * share > how.clamp ? Floats{} : slope};
  }

  /// A clamped value passes no gradient on, not even an infinite one.
  [[nodiscard]] MOEMESH_INLINE static Floats times(Floats grad, Floats slope) {
    return slope == 0.0F ? Floats{} : grad * slope;
  }

  [[nodiscard]] MOEMESH_INLINE WithSlope<S> of_gate(Floats gate) const {
    const bool caps =
        how.function != Nonlinearity::CappedSilu && how.function != Nonlinearity::Situ;
    const WithSlope<S> result = nonlinear(caps ? capped(gate) : gate);
    return {result.value, caps ? (gate > how.clamp ? Floats{} : result.slope) : result.slope};
  }
};

template <class S>
void activate(const Gating& gating, const float* gate, float* up, int64_t count) {
  using Floats = typename S::Floats;
  const GatingSteps<S> steps{gating};
  for (int64_t index = 0; index < count; index += S::kLanes) {
    const Floats linear = steps.linear(load<Floats>(up + index)).value;
    store(up + index, gate != nullptr ? steps.of_gate(load<Floats>(gate + index)).value * linear
                                      : steps.nonlinear(linear).value);
  }
}

template <class S>
void activate_grad(const Gating& gating, float* gate, float* up, const float* hidden_grad,
                   int64_t count, float* hidden) {
  using Floats = typename S::Floats;
  const GatingSteps<S> steps{gating};
  for (int64_t index = 0; index < count; index += S::kLanes) {
    const WithSlope<S> linear = steps.linear(load<Floats>(up + index));
    const WithSlope<S> result =
        gate != nullptr ? steps.of_gate(load<Floats>(gate + index)) : steps.nonlinear(linear.value);
    const auto result_grad = load<Floats>(hidden_grad + index);
    const Floats g_grad = result_grad * result.slope;
    store(hidden + index, gate != nullptr ? result.value * linear.value : result.value);
    store(up + index,
          steps.times(gate != nullptr ? result_grad * result.value : g_grad, linear.slope));
    if (gate != nullptr) store(gate + index, steps.times(result_grad, result.slope) * linear.value);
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
using Doubles = Vector<double, S::kLanes / 2>;

// From a list, since GCC 12 converts a vector in halves.
template <class S, int... Lane>
MOEMESH_INLINE Doubles<S> load_doubles(const float* values, std::integer_sequence<int, Lane...>) {
  return Doubles<S>{values[Lane]...};
}
template <class S>
MOEMESH_INLINE Doubles<S> load_doubles(const float* values) {
  return load_doubles<S>(values, std::make_integer_sequence<int, S::kLanes / 2>{});
}

template <class S>
double wide_dot(const float* left, const float* right, int64_t count) {
  constexpr int kChains = 8;
  constexpr int kWidth = S::kLanes / 2;
  Doubles<S> sums[kChains / kWidth] = {};
  for (int64_t first = 0; first < count; first += kChains) {
    MOEMESH_UNROLL
    for (int chain = 0; chain < kChains; chain += kWidth) {
      sums[chain / kWidth] +=
          load_doubles<S>(left + first + chain) * load_doubles<S>(right + first + chain);
    }
  }
  double total = 0;
  MOEMESH_UNROLL
  for (int chain = 0; chain < kChains; ++chain) total += sums[chain / kWidth][chain % kWidth];
  return total;
}

template <class S>
void normalize_row(const float* values, double factor, const float* weights, int64_t count,
                   float* out) {
  for (int64_t first = 0; first < count; first += S::kLanes / 2) {
    const auto products =
        load_doubles<S>(values + first) * factor * load_doubles<S>(weights + first);
    store(out + first, __builtin_convertvector(products, Vector<float, S::kLanes / 2>));
  }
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
    .wide_dot = wide_dot<S>,
    .normalize = normalize_row<S>,
    .add_scaled = add_scaled<S>,
    .scale = scale_row<S>,
    .transpose_scales = transpose_scales<S>,
    .read = read_streams<S>,
};

}  // namespace moemesh::cpu
