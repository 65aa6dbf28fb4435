// From a tile of finite logits to their scores.
#pragma once

#include "moe_common.h"

namespace moe_ascend {

// Four tiles of UB that hold nothing between the steps of routing.
struct SpareTiles {
  LocalTensor<float> a;
  LocalTensor<float> b;
  LocalTensor<float> c;
  LocalTensor<float> d;
};

// Divides each row by its sum plus epsilon.
__aicore__ inline void normalize_rows(const LocalTensor<float>& tile, const Rows& rows,
                                      float epsilon, const SpareTiles& spare) {
  constexpr float kSmallest = 1.175494351e-38f;  // scores can all be zero
  Muls(spare.a, tile, 1.0f, rows.count * rows.pitch);
  PipeBarrier<PIPE_V>();
  reduce_rows<Reduce::kSum>(spare.b, spare.a, rows);
  PipeBarrier<PIPE_V>();
  Adds(spare.b, spare.b, epsilon + kSmallest, rows.count);
  PipeBarrier<PIPE_V>();
  spread(spare.a, spare.b, rows.count);
  PipeBarrier<PIPE_V>();
  apply_rows<Apply::kDivide>(tile, rows, spare.a);
}

__aicore__ inline void softmax(const LocalTensor<float>& scores, const LocalTensor<float>& logits,
                               const Rows& rows, const SpareTiles& spare) {
  const int32_t count = rows.count * rows.pitch;
  Muls(spare.a, logits, 1.0f, count);
  Muls(scores, logits, 1.0f, count);
  PipeBarrier<PIPE_V>();
  reduce_rows<Reduce::kMax>(spare.b, spare.a, rows);
  PipeBarrier<PIPE_V>();
  spread(spare.a, spare.b, rows.count);
  PipeBarrier<PIPE_V>();
  apply_rows<Apply::kSubtract>(scores, rows, spare.a);
  PipeBarrier<PIPE_V>();
  Exp(scores, scores, count);
  PipeBarrier<PIPE_V>();
  normalize_rows(scores, rows, 0.0f, spare);
}

__aicore__ inline void sigmoid(const LocalTensor<float>& scores, const LocalTensor<float>& logits,
                               int32_t count, const SpareTiles& spare) {
  logistic_denominator(spare.a, logits, 1.0f, count);
  Duplicate(scores, 1.0f, count);
  PipeBarrier<PIPE_V>();
  Div(scores, scores, spare.a, count);
}

// softplus(z) = max(z, 0) + ln(1 + t), where t = exp(-|z|). 1 + t would round a small t away, so
// the logarithm is the series 2 (s + s^3 / 3 + s^5 / 5 + ...) of s = t / (2 + t), at most 1 / 3.
__aicore__ inline void sqrt_softplus(const LocalTensor<float>& scores,
                                     const LocalTensor<float>& logits, int32_t count,
                                     const SpareTiles& spare) {
  constexpr int32_t kLastPower = 13;
  const LocalTensor<float> s = spare.a;
  const LocalTensor<float> square = spare.b;
  const LocalTensor<float> series = spare.c;
  Abs(s, logits, count);
  Maxs(scores, logits, 0.0f, count);
  Duplicate(series, 2.0f / kLastPower, count);
  PipeBarrier<PIPE_V>();
  Muls(s, s, -1.0f, count);
  PipeBarrier<PIPE_V>();
  Exp(s, s, count);
  PipeBarrier<PIPE_V>();
  Adds(square, s, 2.0f, count);
  PipeBarrier<PIPE_V>();
  Div(s, s, square, count);
  PipeBarrier<PIPE_V>();
  Mul(square, s, s, count);
  PipeBarrier<PIPE_V>();
  for (int32_t power = kLastPower - 2; power > 0; power -= 2) {
    Mul(series, series, square, count);
    PipeBarrier<PIPE_V>();
    Adds(series, series, 2.0f / static_cast<float>(power), count);
    PipeBarrier<PIPE_V>();
  }
  Mul(series, series, s, count);
  PipeBarrier<PIPE_V>();
  Add(scores, scores, series, count);
  PipeBarrier<PIPE_V>();
  Sqrt(scores, scores, count);
}

__aicore__ inline void score_rows(Score kind, const LocalTensor<float>& scores,
                                  const LocalTensor<float>& logits, const Rows& rows,
                                  const SpareTiles& spare) {
  if (kind == Score::kSoftmax) {
    softmax(scores, logits, rows, spare);
  } else if (kind == Score::kSigmoid) {
    sigmoid(scores, logits, rows.count * rows.pitch, spare);
  } else {
    sqrt_softplus(scores, logits, rows.count * rows.pitch, spare);
  }
  PipeBarrier<PIPE_V>();
}

}  // namespace moe_ascend
