// From tiles of gate and up to the values that down multiplies.
#pragma once

#include "moe_common.h"

namespace moe_ascend {

struct ActivationTiles {
  LocalTensor<float> gate;
  LocalTensor<float> up;
  LocalTensor<float> scratch;
  LocalTensor<float> more_scratch;
  int32_t count;
};

// Leaves in scratch the polynomial with these coefficients, in the square that more_scratch holds.
__aicore__ inline void cubic(const ActivationTiles& t, float a, float b, float c, float d) {
  Muls(t.scratch, t.more_scratch, a, t.count);
  for (int32_t step = 0; step < 3; ++step) {
    PipeBarrier<PIPE_V>();
    Adds(t.scratch, t.scratch, step == 0 ? b : step == 1 ? c : d, t.count);
    PipeBarrier<PIPE_V>();
    if (step < 2) Mul(t.scratch, t.scratch, t.more_scratch, t.count);
  }
}

// z = limit * tanh(z / limit). A form with Exp would cancel near 0, so this is Lambert's continued
// fraction to the seventh power. It is within 1e-4 up to kFlat, where it reaches 1.
__aicore__ inline void soft_limit(const LocalTensor<float>& z, float limit,
                                  const ActivationTiles& t) {
  constexpr float kFlat = 4.97f;
  Mins(z, z, kFlat * limit, t.count);
  PipeBarrier<PIPE_V>();
  Maxs(z, z, -kFlat * limit, t.count);
  PipeBarrier<PIPE_V>();
  Muls(t.more_scratch, z, 1.0f / limit, t.count);
  PipeBarrier<PIPE_V>();
  Mul(t.more_scratch, t.more_scratch, t.more_scratch, t.count);
  PipeBarrier<PIPE_V>();
  cubic(t, 1.0f, 378.0f, 17325.0f, 135135.0f);
  Mul(z, z, t.scratch, t.count);
  PipeBarrier<PIPE_V>();
  cubic(t, 28.0f, 3150.0f, 62370.0f, 135135.0f);
  Div(z, z, t.scratch, t.count);
  PipeBarrier<PIPE_V>();
}

// (1 + tanh(t)) / 2 is the sigmoid of 2t.
__aicore__ inline void gelu_denominator(const LocalTensor<float>& result,
                                        const LocalTensor<float>& z, int32_t count) {
  constexpr float kCubic = 0.044715f;
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f;
  Mul(result, z, z, count);
  PipeBarrier<PIPE_V>();
  Adds(result, result, 1.0f / kCubic, count);
  PipeBarrier<PIPE_V>();
  Mul(result, result, z, count);
  PipeBarrier<PIPE_V>();
  logistic_denominator(result, result, kCubic * kTwiceRootOfTwoOverPi, count);
}

__aicore__ inline void limit_inputs(const MoeExpertFfnTilingData& tiling,
                                    const ActivationTiles& t) {
  if (tiling.clamp != 0.0f && tiling.activation == Activation::kSitu) {
    soft_limit(t.up, tiling.clamp, t);
  } else if (tiling.clamp != 0.0f) {
    if (tiling.gated && tiling.activation != Activation::kCappedSilu) {
      Mins(t.gate, t.gate, tiling.clamp, t.count);
    }
    Mins(t.up, t.up, tiling.clamp, t.count);
    PipeBarrier<PIPE_V>();
    Maxs(t.up, t.up, -tiling.clamp, t.count);
    PipeBarrier<PIPE_V>();
  }
  if (tiling.up_offset != 0.0f) {
    Adds(t.up, t.up, tiling.up_offset, t.count);
    PipeBarrier<PIPE_V>();
  }
}

__aicore__ inline void apply_function(const MoeExpertFfnTilingData& tiling,
                                      const LocalTensor<float>& z, const ActivationTiles& t) {
  if (tiling.activation == Activation::kRelu2) {
    Maxs(z, z, 0.0f, t.count);
    PipeBarrier<PIPE_V>();
    Mul(z, z, z, t.count);
    return;
  }
  if (tiling.activation == Activation::kGeluTanh) {
    gelu_denominator(t.scratch, z, t.count);
  } else {
    logistic_denominator(t.scratch, z, tiling.alpha, t.count);
  }
  PipeBarrier<PIPE_V>();
  Div(z, z, t.scratch, t.count);
  if (tiling.activation == Activation::kCappedSilu && tiling.clamp != 0.0f) {
    PipeBarrier<PIPE_V>();
    Mins(z, z, tiling.clamp, t.count);
  }
}

// The sigmoid goes into the other factor first, since the soft limit overwrites z.
__aicore__ inline void situ(const MoeExpertFfnTilingData& tiling, const ActivationTiles& t) {
  const LocalTensor<float>& z = tiling.gated ? t.gate : t.up;
  const LocalTensor<float>& other = tiling.gated ? t.up : t.gate;
  if (!tiling.gated) Duplicate(other, 1.0f, t.count);
  logistic_denominator(t.scratch, z, 1.0f, t.count);
  PipeBarrier<PIPE_V>();
  Div(other, other, t.scratch, t.count);
  soft_limit(z, tiling.alpha, t);
}

// Leaves the result in t.up.
__aicore__ inline void activate(const MoeExpertFfnTilingData& tiling, const ActivationTiles& t) {
  limit_inputs(tiling, t);
  if (tiling.activation == Activation::kSitu) {
    situ(tiling, t);
  } else {
    apply_function(tiling, tiling.gated ? t.gate : t.up, t);
    PipeBarrier<PIPE_V>();
    if (!tiling.gated) return;
  }
  Mul(t.up, t.gate, t.up, t.count);
  PipeBarrier<PIPE_V>();
}

}  // namespace moe_ascend
