#pragma once

#include <type_traits>

#include "cpu/gemm/kernels/common/reductions.h"
#include "cpu/gemm/kernels/sequence/softmax.h"

// Attention for many rows. They lie along the lanes, so the softmax has no step across lanes. Each
// product runs on floats, or twice as fast on pairs of 16-bit integers. Those are scaled by their
// vector's length, so that by Cauchy and Schwarz no 32-bit sum can overflow.
namespace moemesh::cpu {

inline constexpr float kPairLength = 32700;
inline constexpr float kWeightsLength = 65000;

/// At most 1 / sqrt(x), and within 0.2% of it. It is finite for 0.
template <class S>
MOEMESH_INLINE typename S::Floats inverse_root(typename S::Floats x) {
  const auto guess = as<typename S::Floats>(0x5f3759dfU - (as<typename S::Words>(x) >> 1));
  return guess * (1.5F - 0.5F * (x * guess) * guess);
}

/// Both times their factors, rounded, as the halves of each lane.
template <class S>
MOEMESH_INLINE typename S::Words pair_up(typename S::Floats low, typename S::Floats high,
                                         typename S::Floats factors) {
  using Words = typename S::Words;
  const auto rounder = splat<typename S::Floats>(kRounder);
  return (as<Words>(S::fma(low, factors, rounder)) & 0xffffU) |
         as<Words>(S::fma(high, factors, rounder)) << 16;
}

template <class S>
void measure_block(const CellBlock& block, int cells) {
  using Floats = typename S::Floats;
  const auto add = [](Floats a, Floats b) MOEMESH_INLINE_LAMBDA { return a + b; };
  const auto energies = [&](const float* rows, int size, int stride) MOEMESH_INLINE_LAMBDA {
    Floats sums[S::kLanes] = {};
    for (int index = 0; index < size; index += S::kLanes) {
      MOEMESH_UNROLL
      for (int cell = 0; cell < S::kLanes; ++cell) {
        const auto values = load<Floats>(rows + cell * stride + index);
        sums[cell] = S::fma(values, values, sums[cell]);
      }
    }
    return reduce_each<S, S::kLanes>(sums, add);
  };
  for (int first = 0; first < cells; first += S::kLanes) {
    store(block.key_energy + first,
          energies(block.keys + first * block.key_size, block.key_size, block.key_size));
    store(block.value_energy + first, energies(block.values + first * block.value_stride,
                                               block.value_size, block.value_stride));
  }
  for (int cell = 0; cell < cells; ++cell) {
    float* values = block.values + cell * block.value_stride;
    const bool is_finite =
        block.value_energy[cell] <= __FLT_MAX__ || scale_row<S>(1, block.value_size, values);
    block.key_factors[cell] = is_finite ? 1 : __builtin_nanf("");
    if (!is_finite) __builtin_memset(values, 0, block.value_size * sizeof(float));
  }
}

/// A value pairs with the one a vector later.
template <class S>
void round_keys(const CellBlock& block, int cells) {
  using Floats = typename S::Floats;
  for (int first = 0; first < cells; first += S::kLanes) {
    const Floats factors = kPairLength * inverse_root<S>(load<Floats>(block.key_energy + first));
    store(block.key_steps + first, load<Floats>(block.key_factors + first) / factors);
    for (int cell = first; cell < first + S::kLanes; ++cell) {
      const float* key = block.keys + cell * block.key_size;
      uint32_t* pairs = block.key_pairs + cell * block.key_size / 2;
      const auto factor = splat<Floats>(factors[cell - first]);
      for (int index = 0; index < block.key_size; index += 2 * S::kLanes) {
        store(pairs + index / 2,
              pair_up<S>(load<Floats>(key + index), load<Floats>(key + index + S::kLanes), factor));
      }
    }
  }
}

template <class S>
void round_values(const CellBlock& block, int cells) {
  using Floats = typename S::Floats;
  const int stride = block.value_stride;
  for (int column = 0; column < block.value_size; column += S::kLanes) {
    const float* values = block.values + column;
    Floats energy[4] = {};
    for (int cell = 0; cell < cells; cell += 4) {
      MOEMESH_UNROLL
      for (int next = 0; next < 4; ++next) {
        const auto value = load<Floats>(values + (cell + next) * stride);
        energy[next] = S::fma(value, value, energy[next]);
      }
    }
    const Floats factors =
        kPairLength * inverse_root<S>((energy[0] + energy[1]) + (energy[2] + energy[3]));
    store(block.value_steps + column, 1.0F / factors);
    for (int cell = 0; cell < cells; cell += 2) {
      store(block.value_pairs + cell / 2 * stride + column,
            pair_up<S>(load<Floats>(values + cell * stride),
                       load<Floats>(values + (cell + 1) * stride), factors));
    }
  }
}

template <class S, int Vectors>
struct RowTiles {
  using Floats = typename S::Floats;
  using Words = typename S::Words;
  static constexpr int kVectors = Vectors;
  static constexpr int kRows = Vectors * S::kLanes;

  static float round_queries(const RowTile& tile, int key_size) {
    Floats largest{};
    for (int lane = 0; lane < kRows; lane += S::kLanes) {
      const auto q = [&](int index) MOEMESH_INLINE_LAMBDA {
        return load<Floats>(tile.q + index * kRows + lane);
      };
      Floats energy{};
      for (int index = 0; index < key_size; ++index) energy = S::fma(q(index), q(index), energy);
      largest = energy <= __FLT_MAX__ ? at_least(energy, largest) : splat<Floats>(-kHidden);
      const Floats factors = kPairLength * inverse_root<S>(energy);
      store(tile.q_steps + lane, 1.0F / factors);
      for (int pair = 0; pair < key_size / 2; ++pair) {
        const int index = pair + pair / S::kLanes * S::kLanes;
        store(tile.q_pairs + pair * kRows + lane,
              pair_up<S>(q(index), q(index + S::kLanes), factors));
      }
    }
    float result = 0;
    for (int lane = 0; lane < S::kLanes; ++lane)
      result = largest[lane] > result ? largest[lane] : result;
    return result;
  }

  /// out[i] = left_steps[i] * gains * (the sum over s of left[i][s] * right[s]) + kept * out[i]
  struct Product {
    const void* left;
    int64_t left_row;
    int64_t left_step;
    void* right;
    int steps;
    const float* left_steps;
    const float* gains;
    const float* kept;  ///< null for zeros
    float* out;

    [[nodiscard]] MOEMESH_INLINE float step_of(int row) const {
      return left_steps != nullptr ? left_steps[row] : 1;
    }
    MOEMESH_INLINE void deliver(int row, int lane, float step, Floats sums) const {
      const Floats result = load<Floats>(gains + lane) * step * sums;
      float* place = out + row * kRows + lane;
      store(place, kept != nullptr ? S::fma(load<Floats>(place), load<Floats>(kept + lane), result)
                                   : result);
    }
  };

  // GCC keeps the sums in registers only in a function of their own.
  template <bool InPairs, int Count>
  [[gnu::noinline]] static void multiply_some(const Product& product, int first) {
    const auto* left = static_cast<const uint32_t*>(product.left) + first * product.left_row;
    const auto* right = static_cast<const uint32_t*>(product.right);
    const int64_t left_row = product.left_row;
    const int64_t left_step = product.left_step;
    using Sums = std::conditional_t<InPairs, Words, Floats>;
    Sums sums[Count][Vectors] = {};
    for (int step = product.steps; step > 0; --step, left += left_step, right += kRows) {
      Sums lanes[Vectors];
      MOEMESH_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        lanes[vector] = load<Sums>(right + vector * S::kLanes);
      MOEMESH_UNROLL
      for (int row = 0; row < Count; ++row) {
        const auto one =
            splat<Sums>(load<std::conditional_t<InPairs, uint32_t, float>>(left + row * left_row));
        MOEMESH_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          if constexpr (InPairs) {
            sums[row][vector] = S::dot_shorts(sums[row][vector], lanes[vector], one);
          } else {
            sums[row][vector] = S::fma(lanes[vector], one, sums[row][vector]);
          }
        }
      }
    }
    const Product own = product;  // which no store can change
    MOEMESH_UNROLL
    for (int row = 0; row < Count; ++row) {
      const float step = own.step_of(first + row);
      MOEMESH_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        if constexpr (InPairs) {
          own.deliver(first + row, vector * S::kLanes, step, to_floats<S>(sums[row][vector]));
        } else {
          own.deliver(first + row, vector * S::kLanes, step, sums[row][vector]);
        }
      }
    }
  }

  /// `count` is a multiple of 8.
  static void multiply(const Product& product, int count, bool in_pairs, PrefetchShare next) {
    if constexpr (requires { S::template multiply_pairs<RowTiles>(product, count, next); }) {
      if (in_pairs && S::template multiply_pairs<RowTiles>(product, count, next)) return;
    }
    Prefetcher<S> prefetcher(next, (count + 5) / 6);
    for (int first = 0; first < count;) {
      prefetcher.step();
      const bool takes_six = (count - first) % 6 == 0 || count - first > 8;
      if constexpr (S::kDotsShorts) {
        if (in_pairs)
          takes_six ? multiply_some<true, 6>(product, first)
                    : multiply_some<true, 4>(product, first);
      }
      if (!in_pairs)
        takes_six ? multiply_some<false, 6>(product, first)
                  : multiply_some<false, 4>(product, first);
      first += takes_six ? 6 : 4;
    }
  }

  /// Turns the scores into weights, of which each row's largest is 1. They count `gains` times, and
  /// what the rows had before `kept` times.
  template <int Degree>
  static void weigh(const RowTile& tile, const TileWork& work, float* gains, float* kept,
                    float* sums) {
    Floats top[Vectors];
    Floats sum[Vectors] = {};
    for (Floats& each : top) each = splat<Floats>(kNoScore);
    float* const scores = work.scores;
    const float* const mask = work.mask;
    const int count = work.cells * kRows;
    cap_scores<S>(scores, count, work.softcap);
    for (int index = 0; mask != nullptr && index < count; index += S::kLanes) {
      store(scores + index, masked(load<Floats>(scores + index), load<Floats>(mask + index)));
    }
    for (int first = 0; first < count; first += kRows) {
      MOEMESH_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const auto score = load<Floats>(scores + first + vector * S::kLanes);
        top[vector] = score > top[vector] ? score : top[vector];
      }
    }
    for (int first = 0; first < count; first += kRows) {
      MOEMESH_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        float* place = scores + first + vector * S::kLanes;
        const Floats weights = power_of_two<S, Degree>(load<Floats>(place) - top[vector]);
        store(place, weights);
        sum[vector] += weights;
      }
    }
    MOEMESH_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      const int lane = vector * S::kLanes;
      const auto earlier_top = load<Floats>(tile.top + lane);
      const Floats new_top = at_least(top[vector], earlier_top);
      const Floats keep = power_of_two<S>(earlier_top - new_top);
      const Floats gain = power_of_two<S>(top[vector] - new_top);
      store(tile.top + lane, new_top);
      store(tile.sum + lane, S::fma(load<Floats>(tile.sum + lane), keep, sum[vector] * gain));
      store(kept + lane, keep);
      store(gains + lane, gain);
      store(sums + lane, sum[vector]);
    }
  }

  /// Weights up to 1 have a length of at most the root of their sum.
  static void round_weights(const TileWork& work, const float* sums, float* gains) {
    Floats factors[Vectors];
    MOEMESH_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      const int lane = vector * S::kLanes;
      const Floats most = kWeightsLength * inverse_root<S>(load<Floats>(sums + lane));
      factors[vector] = most < kPairLength ? most : splat<Floats>(kPairLength);
      store(gains + lane, load<Floats>(gains + lane) / factors[vector]);
    }
    const float* weights = work.scores;
    uint32_t* pairs = work.weight_pairs;
    for (int cell = work.cells; cell > 0; cell -= 2, weights += 2 * kRows, pairs += kRows) {
      MOEMESH_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const int lane = vector * S::kLanes;
        store(pairs + lane, pair_up<S>(load<Floats>(weights + lane),
                                       load<Floats>(weights + kRows + lane), factors[vector]));
      }
    }
  }

  static void add_block(const RowTile& tile, const CellBlock& block, const TileWork& work) {
    alignas(64) float gains[kRows];
    alignas(64) float kept[kRows];
    alignas(64) float sums[kRows];
    for (float& gain : gains) gain = 1;
    const int size = block.key_size;
    multiply(work.rounds_keys ? Product{block.key_pairs, size / 2, 1, tile.q_pairs, size / 2,
                                        block.key_steps, tile.q_steps, nullptr, work.scores}
                              : Product{block.keys, size, 1, tile.q, size, block.key_factors, gains,
                                        nullptr, work.scores},
             work.cells, work.rounds_keys, work.next_keys);
    work.rounds_values ? weigh<4>(tile, work, gains, kept, sums)
                       : weigh<6>(tile, work, gains, kept, sums);
    if (work.rounds_values) round_weights(work, sums, gains);
    const int stride = block.value_stride;
    multiply(work.rounds_values ? Product{block.value_pairs, 1, stride, work.weight_pairs,
                                          work.cells / 2, block.value_steps, gains, kept, tile.out}
                                : Product{block.values, 1, stride, work.scores, work.cells, nullptr,
                                          gains, kept, tile.out},
             block.value_size, work.rounds_values, work.next_values);
  }

  static constexpr RowTileKernels kKernels = {kRows, round_queries, add_block};
};

}  // namespace moemesh::cpu
