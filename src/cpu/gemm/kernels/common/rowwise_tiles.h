#pragma once

#include "cpu/gemm/kernels/common/reductions.h"
#include "cpu/gemm/kernels/common/tile_sums.h"

// Dot products along rows of float weights as they are stored.
namespace moemesh::cpu {

inline constexpr int kRowwiseRows = 4;

/// Weights of any float type times float32 activations.
template <class S, DType Type>
struct FloatRowStep {
  using Operand = typename S::Floats;
  static constexpr int kValues = S::kLanes;
  static constexpr int kWeightBytes = format_of(Type).block_bytes;

  MOEMESH_INLINE static Operand weights(const std::byte* source) {
    if constexpr (Type == DType::Float32) return load<Operand>(source);
    if constexpr (Type == DType::Float16) return S::from_float16(load<typename S::Halves>(source));
    if constexpr (Type == DType::BFloat16) return as<Operand>(S::load_halves(source) << 16);
  }
  MOEMESH_INLINE static auto add(typename S::Floats sums, Operand weights, Operand values) {
    return S::fma(weights, values, sums);
  }
};

template <class S>
struct BFloat16RowStep {
  using Operand = typename S::Words;
  static constexpr int kValues = 2 * S::kLanes;
  static constexpr int kWeightBytes = 2;

  MOEMESH_INLINE static Operand weights(const std::byte* source) { return load<Operand>(source); }
  MOEMESH_INLINE static auto add(typename S::Floats sums, Operand weights, Operand values) {
    return S::dot_bfloat16(sums, weights, values);
  }
};

template <class S, class Step>
struct RowwiseTiles {
  template <int Tokens>
  static void run(const Tile& tile) {
    using Floats = typename S::Floats;
    using Operand = typename Step::Operand;
    constexpr int kValueBytes = sizeof(Operand) / Step::kValues;
    const PanelPiece piece = tile.weights;
    const TokenRows<Tokens> tokens(tile);
    Prefetcher<S> prefetcher(tile.prefetch, piece.depth / kDepthUnit);
    Floats sums[Tokens][kRowwiseRows] = {};
    for (int64_t first = 0; first < piece.depth; first += kDepthUnit) {
      prefetcher.step();
      MOEMESH_UNROLL
      for (int k = 0; k < kDepthUnit; k += Step::kValues) {
        Operand values[Tokens];
        MOEMESH_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          values[token] = load<Operand>(tokens.at[token] + (first + k) * kValueBytes);
        }
        MOEMESH_UNROLL
        for (int row = 0; row < kRowwiseRows; ++row) {
          const Operand weights = Step::weights(piece.blocks + row * piece.row_stride +
                                                (first + k) * Step::kWeightBytes);
          MOEMESH_UNROLL
          for (int token = 0; token < Tokens; ++token) {
            sums[token][row] = Step::add(sums[token][row], weights, values[token]);
          }
        }
      }
    }
    using Totals = Vector<float, kRowwiseRows>;
    MOEMESH_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const Floats reduced = reduce_each<S, kRowwiseRows>(
          sums[token], [](Floats left, Floats right) { return left + right; });
      const Totals totals = __builtin_shufflevector(reduced, reduced, 0, 1, 2, 3);
      float* out = tile.out + token * tile.out_stride;
      store(out, tile.accumulate ? load<Totals>(out) + totals : totals);
    }
  }
};

}  // namespace moemesh::cpu
