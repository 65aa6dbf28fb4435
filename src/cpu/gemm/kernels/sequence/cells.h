#pragma once

#include "cpu/gemm/kernels/common/code_decoders.h"
#include "cpu/gemm/kernels/sequence_contract.h"

// Reads the rows of a cache as they lie. A panel's decoders cannot, since its lanes are 32 rows.
namespace moemesh::cpu {

template <class S>
inline constexpr int kUnitVectors = kDepthUnit / S::kLanes;

template <class S>
MOEMESH_INLINE typename S::Floats float16_at(const std::byte* address) {
  return S::from_float16(splat<typename S::Halves>(load<uint16_t>(address)));
}

template <class S>
MOEMESH_INLINE typename S::Words lane_numbers() {
  typename S::Words numbers{};
  MOEMESH_UNROLL
  for (int lane = 0; lane < S::kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

/// The 32 values that start at `unit`.
template <class S, DType Type>
struct CellUnit {
  using Floats = typename S::Floats;
  using Words = typename S::Words;
  static constexpr Format kFormat = format_of(Type);
  static constexpr int kBytes = kDepthUnit / kFormat.block_values * kFormat.block_bytes;

  const std::byte* unit;

  MOEMESH_INLINE Floats operator[](int vector) const {
    const int first = vector * S::kLanes;
    if constexpr (Type == DType::Float32) {
      return load<Floats>(unit + 4 * first);
    } else if constexpr (Type == DType::Float16) {
      return S::from_float16(load<typename S::Halves>(unit + 2 * first));
    } else if constexpr (Type == DType::BFloat16) {
      return as<Floats>(S::load_halves(unit + 2 * first) << 16);
    } else if constexpr (Type == DType::F8_E4M3) {
      const Words code = S::load_bytes(unit + first);
      const Words half = (code & 0x80U) << 8 | (code & 0x7fU) << 7;
      return S::from_float16(low_halves<S>((code & 0x7fU) == 0x7fU ? half | 0x7fffU : half)) *
             256.0F;
    } else if constexpr (Type == DType::Q8_0) {
      return to_floats<S>(S::load_bytes(unit + 2 + first) << 24) * (float16_at<S>(unit) * 0x1p-24F);
    } else if constexpr (Type == DType::Q4_1 || Type == DType::Q5_1) {
      return to_floats<S>(codes(first)) * float16_at<S>(unit) + float16_at<S>(unit + 2);
    } else if constexpr (Type == DType::IQ4_NL) {
      using Levels = CodeDecoder<S, Type>;
      const Words levels = Levels::iq4_levels(codes(first)) ^ uint32_t { Levels::kFullByteZero };
      return to_floats<S>(signed_byte<S>(levels, 0)) * float16_at<S>(unit);
    } else {
      return to_floats<S>(codes(first) - (Type == DType::Q5_0 ? 16U : 8U)) * float16_at<S>(unit);
    }
  }

  /// The last 16 bytes hold the nibbles, and the 4 before them any fifth bits.
  [[nodiscard]] MOEMESH_INLINE Words codes(int first) const {
    const Words low = S::load_bytes(unit + kBytes - 16 + first % 16) >> (first / 16 * 4) & 15U;
    if constexpr (Type != DType::Q5_0 && Type != DType::Q5_1) return low;
    const auto fifth = splat<Words>(load<uint32_t>(unit + kBytes - 20) >> first);
    return low | (fifth >> lane_numbers<S>() & 1U) << 4;
  }
};

template <class S, DType Type>
void decode_cells(CellList list, float* out, int64_t out_stride) {
  for (int cell = 0; cell < list.count; ++cell, out += out_stride) {
    if (list.cells[cell] == nullptr) {
      __builtin_memset(out, 0, list.size * sizeof(float));
      continue;
    }
    CellUnit<S, Type> unit{list.cells[cell] + list.offset};
    for (int first = 0; first < list.size; first += kDepthUnit, unit.unit += unit.kBytes) {
      MOEMESH_UNROLL
      for (int vector = 0; vector < kUnitVectors<S>; ++vector) {
        store(out + first + vector * S::kLanes, unit[vector]);
      }
    }
  }
}

}  // namespace moemesh::cpu
