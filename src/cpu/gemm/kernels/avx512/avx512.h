#pragma once

#include <immintrin.h>

#include "cpu/gemm/kernels/common/vectors.h"

namespace moemesh::cpu {

/// AVX-512 F, BW and VL. See generic/generic.cpp for the meaning of each member.
struct Avx512Operations : VectorTypes<16> {
  // 32 registers: 12 integer sums with their 12 float totals. No tile passes 8 tokens, because each
  // token's address takes one of the 16 general registers.
  static constexpr int kFloatTokens = 8;
  static constexpr int kInt8Tokens = 6;
  static constexpr int kDirectInt8Tokens = 4;
  static constexpr int kLeastFloatTokens = 6;
  static constexpr int kRowwiseTokens = 6;
  static constexpr bool kReadsStoredCodes = true;
  static constexpr int float_vectors(int) { return 2; }
  static constexpr int int8_vectors(int, bool) { return 2; }
  static constexpr ByteDot kByteDot = ByteDot::Int16Pairs;

  MOEMESH_INLINE static Floats fma(Floats left, Floats right, Floats sum) {
    return _mm512_fmadd_ps(left, right, sum);
  }

  MOEMESH_INLINE static Words load_halves(const std::byte* source) {
    return as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(source)));
  }
  MOEMESH_INLINE static Words load_bytes(const std::byte* source) {
    return as<Words>(_mm512_cvtepu8_epi32(load<__m128i>(source)));
  }
  MOEMESH_INLINE static void store_bytes(void* out, Words lanes) {
    store(out, __builtin_convertvector(lanes, Vector<uint8_t, kLanes>));
  }
  MOEMESH_INLINE static Words load_quads(const std::byte* source, int64_t stride) {
    __m512i quads = _mm512_castsi128_si512(load<__m128i>(source));
    quads = _mm512_inserti32x4(quads, load<__m128i>(source + stride), 1);
    quads = _mm512_inserti32x4(quads, load<__m128i>(source + 2 * stride), 2);
    return as<Words>(_mm512_inserti32x4(quads, load<__m128i>(source + 3 * stride), 3));
  }
  MOEMESH_INLINE static Words repeat_quad(Vector<uint32_t, 4> q) {
    return Words{q[0], q[1], q[2], q[3], q[0], q[1], q[2], q[3],
                 q[0], q[1], q[2], q[3], q[0], q[1], q[2], q[3]};
  }

  MOEMESH_INLINE static Floats from_float16(Halves halves) {
    return _mm512_cvtph_ps(as<__m256i>(halves));
  }
  MOEMESH_INLINE static Halves to_float16(Floats values) {
    return as<Halves>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  MOEMESH_INLINE static Words shuffle_bytes(Words table, Words indices) {
    return as<Words>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indices)));
  }

  static constexpr int kMostPermutedEntries = 1024;
  /// Picks from two vectors of halves laid end to end, by the low bits of each index.
  MOEMESH_INLINE static Shorts permute_halves(Shorts low, Shorts high, Shorts indices) {
    return as<Shorts>(
        _mm512_permutex2var_epi16(as<__m512i>(low), as<__m512i>(indices), as<__m512i>(high)));
  }

  MOEMESH_INLINE static Words dot_pairs(Words sums, Words codes, Words values) {
    const __m512i products = _mm512_maddubs_epi16(as<__m512i>(codes), as<__m512i>(values));
    return settled(as<Words>(_mm512_add_epi16(as<__m512i>(sums), products)));
  }
  MOEMESH_INLINE static Words add_pairs(Words pairs, Words factors = splat<Words>(0x10001U)) {
    return as<Words>(_mm512_madd_epi16(as<__m512i>(pairs), as<__m512i>(factors)));
  }
  MOEMESH_INLINE static Words dot_signed_pairs(Words sums, Words codes, Words values) {
    const __m512i flipped =
        _mm512_mask_sub_epi8(as<__m512i>(values), _mm512_movepi8_mask(as<__m512i>(codes)),
                             _mm512_setzero_si512(), as<__m512i>(values));
    return dot_pairs(sums, as<Words>(_mm512_abs_epi8(as<__m512i>(codes))), as<Words>(flipped));
  }

  /// Keeps the compiler from regrouping a chain of sums into a tree that outgrows the registers.
  MOEMESH_INLINE static Words settled(Words sums) {
#ifdef __AVX512F__
    asm("" : "+v"(sums));
#endif
    return sums;
  }
};

}  // namespace moemesh::cpu
