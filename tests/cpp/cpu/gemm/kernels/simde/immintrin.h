// Stands in for the compiler's header: AVX2 stays native, and SIMDe supplies what is newer.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>

#include "tile_model.h"

// The intrinsics that SIMDe lacks.
namespace simde_shims {

template <class Half>
struct Halves {
  Half low;
  Half high;
};

static inline simde__m512i cvtepu16_epi32(__m256i values) {
  const auto [low, high] = __builtin_bit_cast(Halves<__m128i>, values);
  return __builtin_bit_cast(
      simde__m512i, (Halves<__m256i>{_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)}));
}

static inline simde__m512i cvtepu8_epi32(__m128i values) {
  return cvtepu16_epi32(_mm256_cvtepu8_epi16(values));
}

static inline simde__m512 cvtph_ps(__m256i values) {
  const auto [low, high] = __builtin_bit_cast(Halves<__m128i>, values);
  return __builtin_bit_cast(simde__m512,
                            (Halves<__m256>{_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}));
}

template <int Rounding>
static inline __m256i cvtps_ph(simde__m512 values) {
  const auto [low, high] = __builtin_bit_cast(Halves<__m256>, values);
  return _mm256_set_m128i(_mm256_cvtps_ph(high, Rounding), _mm256_cvtps_ph(low, Rounding));
}

static inline simde__mmask32 testn_epi16_mask(simde__m512i left, simde__m512i right) {
  return ~simde_mm512_test_epi16_mask(left, right);
}

template <int Scale>
static inline simde__m512i i32gather_epi32(simde__m512i indices, const void* table) {
  const auto [low, high] = __builtin_bit_cast(Halves<__m256i>, indices);
  const auto* words = static_cast<const int*>(table);
  return __builtin_bit_cast(simde__m512i,
                            (Halves<__m256i>{_mm256_i32gather_epi32(words, low, Scale),
                                             _mm256_i32gather_epi32(words, high, Scale)}));
}

}  // namespace simde_shims

#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_i32gather_epi32
#undef _mm512_testn_epi16_mask
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm512_cvtepu16_epi32 simde_shims::cvtepu16_epi32
#define _mm512_cvtepu8_epi32 simde_shims::cvtepu8_epi32
#define _mm512_cvtph_ps simde_shims::cvtph_ps
#define _mm512_cvtps_ph(values, rounding) simde_shims::cvtps_ph<rounding>(values)
#define _mm512_i32gather_epi32(indices, table, scale) \
  simde_shims::i32gather_epi32<scale>(indices, table)
#define _mm512_testn_epi16_mask simde_shims::testn_epi16_mask
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

// SIMDe 0.7 gives this alias the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbssd
#undef _tile_dpbsud
#undef _tile_dpbusd
#undef _tile_dpbuud
#undef _tile_dpbf16ps
#define _tile_loadconfig tile_model::load_configuration
#define _tile_storeconfig tile_model::store_configuration
#define _tile_loadd tile_model::load
#define _tile_stored tile_model::store
#define _tile_zero tile_model::zero
#define _tile_dpbssd(sums, left, right) tile_model::multiply_bytes(sums, left, true, right, true)
#define _tile_dpbsud(sums, left, right) tile_model::multiply_bytes(sums, left, true, right, false)
#define _tile_dpbusd(sums, left, right) tile_model::multiply_bytes(sums, left, false, right, true)
#define _tile_dpbuud(sums, left, right) tile_model::multiply_bytes(sums, left, false, right, false)
#define _tile_dpbf16ps tile_model::multiply_bfloat16
