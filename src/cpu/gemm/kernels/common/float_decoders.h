#pragma once

#include "cpu/gemm/kernels/common/columns.h"

// Formats of single values. value(columns, first, k) is column first + k of a block, where `first`
// is even and k is known at compile time. kFieldBytes is the width of a column's field.
namespace moemesh::cpu {

template <class S>
struct Float32Decoder : BlockOf<DType::Float32> {
  static constexpr int kFieldBytes = 4;
  MOEMESH_INLINE static auto value(Columns<S> columns, int64_t first, int k) {
    return columns.float32(4 * (first + k));
  }
};

template <class S>
struct Float16Decoder : BlockOf<DType::Float16> {
  static constexpr int kFieldBytes = 2;
  MOEMESH_INLINE static auto value(Columns<S> columns, int64_t first, int k) {
    return columns.float16(2 * (first + k));
  }
};

/// Neighbours stay paired: native products want that, and a shift or a mask parts them.
template <class S>
struct BFloat16Decoder : BlockOf<DType::BFloat16> {
  static constexpr int kFieldBytes = 4;
  MOEMESH_INLINE static auto value(Columns<S> columns, int64_t first, int k) {
    const auto pair = columns.word(2 * first + 4 * (k / 2));
    return as<typename S::Floats>(k % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
  }
};

template <int First>
struct PickFrom {
  static constexpr int at(int lane) { return First + lane; }
};

/// Neighbours stay paired here too, and two vectors of rows are decoded at once.
template <class S>
struct Fp8Decoder : BlockOf<DType::FP8_E4M3> {
  static constexpr int kFieldBytes = 2;
  MOEMESH_INLINE static auto value(Columns<S> columns, int64_t first, int k) {
    using Shorts = typename S::Shorts;
    using Signed = Vector<int16_t, 2 * S::kLanes>;
    Columns<S> both = columns;
    both.vector = columns.vector / 2 * 2;
    const auto pairs = load<Shorts>(both.template at<2>(first + k / 2 * 2));
    // Shifted into a float16's fields, a code reads as its value / 256, subnormals included.
    auto halves = as<Shorts>(as<Signed>(k % 2 == 0 ? pairs << 8 : pairs) >> 1) & 0xbf80;
    // Only the NaN code carries into the top bit of the exponent.
    halves |= (halves + 0x80) & 0x4000;
    constexpr auto kLanes = std::make_integer_sequence<int, S::kLanes>{};
    const auto own = columns.vector % 2 == 0 ? shuffle<PickFrom<0>>(halves, halves, kLanes)
                                             : shuffle<PickFrom<S::kLanes>>(halves, halves, kLanes);
    return S::from_float16(own) * (columns.scale_apart() * 256.0F);
  }
};

}  // namespace moemesh::cpu
