#pragma once

#include <arm_neon.h>

#include "cpu/gemm/kernels/common/vectors.h"

namespace moemesh::cpu {

/// What every AArch64 processor has. See generic/generic.cpp for the meaning of each member.
struct NeonOperations : VectorTypes<4> {
  // 32 registers: 24 float sums, or 8 integer sums with their 8 float totals.
  static constexpr int kFloatTokens = 6;
  static constexpr int kInt8Tokens = 4;
  static constexpr int kDirectInt8Tokens = 1;
  static constexpr int kRowwiseTokens = 5;
  static constexpr int float_vectors(int tokens) { return tokens <= 2 ? 8 : 4; }
  static constexpr int int8_vectors(int tokens, bool) { return tokens <= 2 ? 4 : 2; }
  static constexpr ByteDot kByteDot = ByteDot::SignedBySigned;

  MOEMESH_INLINE static Floats fma(Floats left, Floats right, Floats sum) {
    return vfmaq_f32(sum, left, right);
  }

  MOEMESH_INLINE static Words load_halves(const std::byte* source) {
    return vmovl_u16(load<uint16x4_t>(source));
  }
  MOEMESH_INLINE static Words load_bytes(const std::byte* source) {
    const uint32x2_t bytes{load<uint32_t>(source), 0};
    return vmovl_u16(vget_low_u16(vmovl_u8(as<uint8x8_t>(bytes))));
  }
  MOEMESH_INLINE static void store_bytes(void* out, Words lanes) {
    store(out, shuffle_bytes(lanes, splat<Words>(0x0c080400U))[0]);
  }
  MOEMESH_INLINE static Words load_quads(const std::byte* source, int64_t) {
    return load<Words>(source);
  }
  MOEMESH_INLINE static Words repeat_quad(Vector<uint32_t, 4> quad) { return quad; }

  MOEMESH_INLINE static Floats from_float16(Halves halves) {
    return vcvt_f32_f16(as<float16x4_t>(halves));
  }
  MOEMESH_INLINE static Halves to_float16(Floats values) {
    return as<Halves>(vcvt_f16_f32(values));
  }

  MOEMESH_INLINE static Words shuffle_bytes(Words table, Words indices) {
    return as<Words>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(indices)));
  }

  /// A pair of products is at most 2 * 128 * 127 and fits int16.
  MOEMESH_INLINE static Words dot_quads(Words sums, Words codes, Words values) {
    const auto left = as<int8x16_t>(codes);
    const auto right = as<int8x16_t>(values);
    const int16x8_t pairs =
        vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right));
    return as<Words>(vpadalq_s16(as<int32x4_t>(sums), pairs));
  }
};

}  // namespace moemesh::cpu
