#pragma once

#include "cpu/gemm/kernels/common/reductions.h"
#include "cpu/gemm/kernels/sequence_contract.h"

namespace moemesh::cpu {

/// A strip of the state's rows stays in the cache for all the tokens. Each token reads it once for
/// both of its products, since the update changes the output by only d * (key . query).
template <class S>
void recur(const Recurrence& work) {
  using Floats = typename S::Floats;
  constexpr int kRows = S::kLanes;
  constexpr int kPart = S::kSums / 2 < kRows ? S::kSums / 2 : kRows;
  const auto add = [](Floats a, Floats b) MOEMESH_INLINE_LAMBDA { return a + b; };
  const int size = work.size;
  const int stride = 2 * size + kMostLanes;
  for (int token = 0; token < work.tokens; ++token) {
    float* decayed = work.scratch + token * stride;
    Floats overlap{};
    for (int index = 0; index < size; index += S::kLanes) {
      const int at = token * size + index;
      const auto key = load<Floats>(work.keys + at);
      const auto query = load<Floats>(work.queries + at);
      store(decayed + index, key * load<Floats>(work.decays + at));
      store(decayed + size + index, query * load<Floats>(work.decays + at));
      overlap = S::fma(key, query, overlap);
    }
    decayed[2 * size] = reduce_each<S, 1>(&overlap, add)[0];
  }

  for (int first = 0; first < work.rows; first += kRows) {
    const float* from = work.from + first * size;
    float* const to = work.to + first * size;
    for (int token = 0; token < work.tokens; ++token, from = to) {
      const float* decayed = work.scratch + token * stride;
      Floats by_key[kRows];
      Floats by_query[kRows];
      MOEMESH_UNROLL
      for (int part = 0; part < kRows; part += kPart) {
        Floats key_sums[kPart] = {};
        Floats query_sums[kPart] = {};
        for (int index = 0; index < size; index += S::kLanes) {
          const auto key = load<Floats>(decayed + index);
          const auto query = load<Floats>(decayed + size + index);
          MOEMESH_UNROLL
          for (int row = 0; row < kPart; ++row) {
            const auto state = load<Floats>(from + (part + row) * size + index);
            key_sums[row] = S::fma(state, key, key_sums[row]);
            query_sums[row] = S::fma(state, query, query_sums[row]);
          }
        }
        MOEMESH_UNROLL
        for (int row = 0; row < kPart; ++row) {
          by_key[part + row] = key_sums[row];
          by_query[part + row] = query_sums[row];
        }
      }
      float* values = work.values + token * work.value_stride + first;
      Floats change = load<Floats>(values);
      if (work.corrects) change -= reduce_each<S, kRows>(by_key, add);
      change *= work.gains[token];
      store(values,
            S::fma(change, splat<Floats>(decayed[2 * size]), reduce_each<S, kRows>(by_query, add)));

      float changes[kRows];
      store(changes, change);
      const float* decays = work.decays + token * size;
      const float* keys = work.keys + token * size;
      for (int index = 0; index < size; index += S::kLanes) {
        const auto decay = load<Floats>(decays + index);
        const auto key = load<Floats>(keys + index);
        MOEMESH_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const int at = row * size + index;
          store(to + at, S::fma(key, splat<Floats>(changes[row]), load<Floats>(from + at) * decay));
        }
      }
    }
  }
}

template <class S>
void add_products(const float* left, const float* right, int64_t count, float* sums) {
  using Floats = typename S::Floats;
  for (int64_t index = 0; index < count; index += S::kLanes) {
    store(sums + index, S::fma(load<Floats>(left + index), load<Floats>(right + index),
                               load<Floats>(sums + index)));
  }
}

}  // namespace moemesh::cpu
