#pragma once

#include "cpu/gemm/kernels/common/reductions.h"
#include "cpu/gemm/kernels/sequence/cells.h"
#include "cpu/gemm/kernels/sequence/softmax.h"

// Attention for a few heads of one token, in float32, straight from the cache. The lanes run along
// a head. In a vector of scores, lane i belongs to row i % Rows.
namespace moemesh::cpu {

template <class S, DType Type, int Rows>
void score_cells(const HeadRows& rows, CellList keys, PrefetchShare next) {
  using Floats = typename S::Floats;
  using Unit = CellUnit<S, Type>;
  // Each cell's address takes a general register.
  constexpr int kSums = Rows == 1 && S::kSums > 8 && S::kLanes <= 8 ? 8 : S::kSums;
  constexpr int kCells = kSums / Rows;
  const int groups = (keys.count + kMostLanes - 1) / kMostLanes * (kMostLanes / kCells);
  Prefetcher<S> prefetcher(next, groups);
  for (int group = 0; group < groups; ++group) {
    prefetcher.step();
    const std::byte* const* cells = keys.cells + group * kCells;
    Floats sums[kSums] = {};
    int64_t offset = keys.offset;
    for (int first = 0; first < keys.size; first += kDepthUnit, offset += Unit::kBytes) {
      MOEMESH_UNROLL
      for (int vector = 0; vector < kUnitVectors<S>; ++vector) {
        Floats q[Rows];
        MOEMESH_UNROLL
        for (int row = 0; row < Rows; ++row) {
          q[row] = load<Floats>(rows.q + row * keys.size + first + vector * S::kLanes);
        }
        MOEMESH_UNROLL
        for (int cell = 0; cell < kCells; ++cell) {
          const Floats key = Unit{cells[cell] + offset}[vector];
          MOEMESH_UNROLL
          for (int row = 0; row < Rows; ++row) {
            sums[cell * Rows + row] = S::fma(key, q[row], sums[cell * Rows + row]);
          }
        }
      }
    }
    MOEMESH_UNROLL
    for (int first = 0; first < kSums; first += S::kLanes) {
      store(rows.weights + group * kSums + first,
            reduce_each<S, S::kLanes>(
                sums + first, [](Floats a, Floats b) MOEMESH_INLINE_LAMBDA { return a + b; }));
    }
  }
}

template <int Rows>
struct PickCell {
  static constexpr int at(int lane) { return lane / Rows; }
};
template <int Distance>
struct PickPartner {
  static constexpr int at(int lane) { return lane ^ Distance; }
};
template <int Rows>
struct PickRow {
  static constexpr int at(int lane) { return lane % Rows; }
};

/// Gives each lane the combination of all the lanes of its row.
template <class S, int Rows, class Combine>
MOEMESH_INLINE typename S::Floats over_cells(typename S::Floats lanes, Combine combine) {
  if constexpr (Rows == S::kLanes) {
    return lanes;
  } else {
    return over_cells<S, 2 * Rows>(combine(lanes, shuffle<PickPartner<Rows>>(lanes, lanes)),
                                   combine);
  }
}

template <class S, int Rows>
void weigh_scores(const HeadRows& rows, int cells, float* kept) {
  using Floats = typename S::Floats;
  const auto by_row = [](const float* values) MOEMESH_INLINE_LAMBDA {
    Floats lanes{};
    __builtin_memcpy(&lanes, values, Rows * sizeof(float));
    return shuffle<PickRow<Rows>>(lanes, lanes);
  };
  const auto larger = [](Floats a, Floats b) MOEMESH_INLINE_LAMBDA { return a > b ? a : b; };
  const int count = (cells + kMostLanes - 1) / kMostLanes * kMostLanes * Rows;
  cap_scores<S>(rows.weights, count, rows.softcap);
  const Floats slopes = by_row(rows.slopes);
  const Floats earlier_top = by_row(rows.top);
  Floats top = earlier_top;
  for (int index = 0; index < count; index += S::kLanes) {
    Floats mask = load<Floats>(rows.mask + index / Rows);
    mask = shuffle<PickCell<Rows>>(mask, mask);
    const Floats scores =
        mask == kHidden ? mask : S::fma(mask, slopes, load<Floats>(rows.weights + index));
    store(rows.weights + index, scores);
    top = larger(scores, top);
  }
  top = over_cells<S, Rows>(top, larger);
  Floats sum{};
  for (int index = 0; index < count; index += S::kLanes) {
    const Floats weights = power_of_two<S>(load<Floats>(rows.weights + index) - top);
    store(rows.weights + index, weights);
    sum += weights;
  }
  const Floats keep = power_of_two<S>(earlier_top - top);
  sum = S::fma(
      by_row(rows.sum), keep,
      over_cells<S, Rows>(sum, [](Floats a, Floats b) MOEMESH_INLINE_LAMBDA { return a + b; }));
  __builtin_memcpy(kept, &keep, Rows * sizeof(float));
  __builtin_memcpy(rows.top, &top, Rows * sizeof(float));
  __builtin_memcpy(rows.sum, &sum, Rows * sizeof(float));
}

/// `Width` vectors of each row, from vector `First` of the unit at `column`.
template <class S, DType Type, int Rows, int Width, int First>
MOEMESH_INLINE void add_strip(const HeadRows& rows, const float* kept, CellList values, int column,
                              Prefetcher<S>& prefetcher) {
  using Floats = typename S::Floats;
  using Unit = CellUnit<S, Type>;
  constexpr int kCellsPerStep = 4;
  float* out = rows.out + column + First * S::kLanes;
  const int64_t offset = values.offset + column / kDepthUnit * Unit::kBytes;
  Floats sums[Rows][Width];
  MOEMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    MOEMESH_UNROLL
    for (int vector = 0; vector < Width; ++vector) {
      sums[row][vector] = load<Floats>(out + row * values.size + vector * S::kLanes) * kept[row];
    }
  }
  const float* weights = rows.weights;
  for (int cell = 0; cell < values.count; ++cell, weights += Rows) {
    if (cell % kCellsPerStep == 0) prefetcher.step();
    const Unit unit{values.cells[cell] + offset};
    Floats value[Width];
    MOEMESH_UNROLL
    for (int vector = 0; vector < Width; ++vector) value[vector] = unit[First + vector];
    MOEMESH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      MOEMESH_UNROLL
      for (int vector = 0; vector < Width; ++vector) {
        sums[row][vector] = S::fma(value[vector], splat<Floats>(weights[row]), sums[row][vector]);
      }
    }
  }
  MOEMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    MOEMESH_UNROLL
    for (int vector = 0; vector < Width; ++vector) {
      store(out + row * values.size + vector * S::kLanes, sums[row][vector]);
    }
  }
  if constexpr (First + Width < kUnitVectors<S>) {
    add_strip<S, Type, Rows, Width, First + Width>(rows, kept, values, column, prefetcher);
  }
}

template <class S, DType Type, int Rows>
void add_values(const HeadRows& rows, const float* kept, CellList values, PrefetchShare next) {
  constexpr int kWidth = S::kSums / Rows < kUnitVectors<S> ? S::kSums / Rows : kUnitVectors<S>;
  Prefetcher<S> prefetcher(next,
                           int64_t{values.size} / (kWidth * S::kLanes) * ((values.count + 3) / 4));
  for (int column = 0; column < values.size; column += kDepthUnit) {
    add_strip<S, Type, Rows, kWidth, 0>(rows, kept, values, column, prefetcher);
  }
}

}  // namespace moemesh::cpu
