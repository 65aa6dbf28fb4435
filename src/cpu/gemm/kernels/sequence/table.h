#pragma once

#include "cpu/gemm/kernels/sequence/head_rows.h"
#include "cpu/gemm/kernels/sequence/recurrence.h"
#include "cpu/gemm/kernels/sequence/row_tiles.h"

// Beyond generic/generic.h, a set has:
//   kSums         the vectors of sums that fit its registers beside their operands
//   kTileVectors  the same in a tile of six
//   kDotsShorts   whether it has dot_shorts(sums, left, right), which adds the products of both
//                 int16 halves to each lane
namespace moemesh::cpu {

template <class S>
void sigmoid_of_row(const float* values, int64_t count, float* out) {
  using Floats = typename S::Floats;
  int64_t index = 0;
  for (; index + S::kLanes <= count; index += S::kLanes) {
    store(out + index, sigmoid<S>(load<Floats>(values + index)));
  }
  Floats rest{};
  __builtin_memcpy(&rest, values + index, (count - index) * sizeof(float));
  rest = sigmoid<S>(rest);
  __builtin_memcpy(out + index, &rest, (count - index) * sizeof(float));
}

template <class S, size_t Index, int Rows = 1>
constexpr void add_cache_format(SequenceKernels& set) {
  constexpr DType kType = kCacheFormats[Index];
  set.decode[Index] = decode_cells<S, kType>;
  HeadRowKernels& kernels = set.head_rows[__builtin_ctz(Rows)];
  kernels.weigh = weigh_scores<S, Rows>;
  // Every kernel takes time to compile, and these are the caches that people use.
  if constexpr (kType == DType::Float32 || kType == DType::Float16 || kType == DType::Q8_0) {
    kernels.score[Index] = score_cells<S, kType, Rows>;
    kernels.add_values[Index] = add_values<S, kType, Rows>;
  }
  set.most_head_rows = Rows;
  if constexpr (2 * Rows <= S::kLanes && 4 * Rows <= S::kSums)
    add_cache_format<S, Index, 2 * Rows>(set);
}

/// For a set that only multiplies 16-bit integers faster than the one below it.
template <class S>
constexpr SequenceKernels tile_kernels() {
  SequenceKernels set{};
  set.narrow = RowTiles<S, S::kTileVectors / 2>::kKernels;
  set.wide = RowTiles<S, S::kTileVectors>::kKernels;
  return set;
}

template <class S>
constexpr SequenceKernels all_sequence_kernels() {
  SequenceKernels set = tile_kernels<S>();
  [&]<size_t... Index>(std::index_sequence<Index...>) { (add_cache_format<S, Index>(set), ...); }
  (std::make_index_sequence<kCacheFormats.size()>());
  set.measure = measure_block<S>;
  if constexpr (S::kDotsShorts) {
    set.round_keys = round_keys<S>;
    set.round_values = round_values<S>;
  }
  set.recur = recur<S>;
  set.add_products = add_products<S>;
  set.sigmoid = sigmoid_of_row<S>;
  return set;
}

}  // namespace moemesh::cpu
