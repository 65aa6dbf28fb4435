#pragma once

#include "cpu/gemm/kernels/avx512/avx512.h"

namespace moemesh::cpu {

struct Avx512VnniOperations : Avx512Operations {
  static constexpr int kInt8Tokens = 8;
  static constexpr int kDirectInt8Tokens = 8;
  static constexpr int kCheapDirectTiles = 6;
  static constexpr ByteDot kByteDot = ByteDot::UnsignedBySigned;

  MOEMESH_INLINE static Words dot_quads(Words sums, Words codes, Words values) {
    return as<Words>(
        _mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(codes), as<__m512i>(values)));
  }
  MOEMESH_INLINE static Words dot_shorts(Words sums, Words left, Words right) {
    return settled(
        as<Words>(_mm512_dpwssd_epi32(as<__m512i>(sums), as<__m512i>(left), as<__m512i>(right))));
  }
};

}  // namespace moemesh::cpu
