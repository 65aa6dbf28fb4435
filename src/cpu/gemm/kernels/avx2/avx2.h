#pragma once

#include <immintrin.h>

#include "cpu/gemm/kernels/common/vectors.h"

namespace moemesh::cpu {

/// See generic/generic.cpp for the meaning of each member.
struct Avx2Operations : VectorTypes<8> {
  // 16 registers: 12 float sums, or 10 integer sums whose float totals live in the cache.
  static constexpr int kFloatTokens = 6;
  static constexpr int kInt8Tokens = 5;
  static constexpr int kDirectInt8Tokens = 4;
  static constexpr int kCheapDirectTiles = 3;
  static constexpr int kSignedTokens = 8;
  static constexpr int kTwoGroupTokens = 4;
  static constexpr bool kReadsStoredCodes = true;
  static constexpr int float_vectors(int tokens) { return tokens <= 3 ? 4 : 2; }
  static constexpr int int8_vectors(int tokens, bool moves_signs) {
    return tokens == 1 ? 4 : moves_signs && tokens > 2 ? 1 : 2;
  }
  static constexpr ByteDot kByteDot = ByteDot::Int16Pairs;

  MOEMESH_INLINE static Floats fma(Floats left, Floats right, Floats sum) {
    return _mm256_fmadd_ps(left, right, sum);
  }

  MOEMESH_INLINE static Words load_halves(const std::byte* source) {
    return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(source)));
  }
  MOEMESH_INLINE static Words load_bytes(const std::byte* source) {
    return as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
  }
  MOEMESH_INLINE static void store_bytes(void* out, Words lanes) {
    const auto gathered = as<__m256i>(shuffle_bytes(lanes, splat<Words>(0x0c080400U)));
    store(out, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(gathered),
                                                    _mm256_extracti128_si256(gathered, 1))));
  }
  MOEMESH_INLINE static Words load_quads(const std::byte* source, int64_t stride) {
    return as<Words>(_mm256_set_m128i(load<__m128i>(source + stride), load<__m128i>(source)));
  }
  MOEMESH_INLINE static Words repeat_quad(Vector<uint32_t, 4> quad) {
    return Words{quad[0], quad[1], quad[2], quad[3], quad[0], quad[1], quad[2], quad[3]};
  }

  MOEMESH_INLINE static Floats from_float16(Halves halves) {
    return _mm256_cvtph_ps(as<__m128i>(halves));
  }
  MOEMESH_INLINE static Halves to_float16(Floats values) {
    return as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  MOEMESH_INLINE static Words shuffle_bytes(Words table, Words indices) {
    return as<Words>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(indices)));
  }

  MOEMESH_INLINE static Words dot_pairs(Words sums, Words codes, Words values) {
    const __m256i products = _mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(values));
    return settled(as<Words>(_mm256_add_epi16(as<__m256i>(sums), products)));
  }
  MOEMESH_INLINE static Words add_pairs(Words pairs, Words factors = splat<Words>(0x10001U)) {
    return as<Words>(_mm256_madd_epi16(as<__m256i>(pairs), as<__m256i>(factors)));
  }
  MOEMESH_INLINE static Words dot_signed_pairs(Words sums, Words codes, Words values) {
    return dot_pairs(sums, as<Words>(_mm256_abs_epi8(as<__m256i>(codes))),
                     as<Words>(_mm256_sign_epi8(as<__m256i>(values), as<__m256i>(codes))));
  }

  /// Keeps the compiler from regrouping a chain of sums into a tree that outgrows the registers.
  MOEMESH_INLINE static Words settled(Words sums) {
#ifdef __AVX2__
    asm("" : "+x"(sums));
#endif
    return sums;
  }
};

}  // namespace moemesh::cpu
