#pragma once

#include "cpu/gemm/kernels/common/code_decoders.h"

// The decoders of safetensors' formats, whose scales the driver gathers from a tensor of their own.
namespace moemesh::cpu {

template <class S>
struct Mxfp4HfDecoder : CodeDecoder<S, DType::MXFP4_HF> {
  static constexpr int kZero = 12;
  static constexpr int kEvensFirst = 32;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Mxfp4HfDecoder::fp4_levels(Mxfp4HfDecoder::nibbles(columns, 0, quad));
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    *scale = columns.scale_apart() * 0.5F;
  }
};

template <class S>
struct Int4CtDecoder : CodeDecoder<S, DType::INT4_CT> {
  static constexpr int kZero = 8;
  static constexpr int kEvensFirst = 32;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Int4CtDecoder::nibbles(columns, 0, quad);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    *scale = columns.scale_apart();
  }
};

template <class S>
struct Nvfp4HfDecoder : Fp4In16s<S, DType::NVFP4_HF> {
  static constexpr int kEvensFirst = 16;
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    scale[0] = columns.scale_apart(0) * 0.5F;
    scale[1] = columns.scale_apart(1) * 0.5F;
  }
};

template <class S>
struct Int4ZpDecoder : CodeDecoder<S, DType::INT4_ZP> {
  static constexpr bool kHasOffset = true;
  static constexpr int kZero = 0;
  static constexpr int kEvensFirst = 32;
  static constexpr int kMostDirectTokens = 2;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return Int4ZpDecoder::nibbles(columns, 0, quad);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto* offset) {
    *scale = columns.scale_apart(0);
    *offset = -*scale * columns.scale_apart(1);
  }
};

template <class S>
struct Int8Decoder : CodeDecoder<S, DType::INT8_SCALED> {
  static constexpr bool kSharedBytes = false;
  static constexpr CodeRange kRange = CodeRange::FullBytes;
  static constexpr int kZero = Int8Decoder::kFullByteZero;
  static constexpr int kMostDirectTokens = 2;
  MOEMESH_INLINE static auto codes(Columns<S> columns, int, int quad) {
    return columns.word(4 * quad) ^ (0x01010101U * kZero);
  }
  MOEMESH_INLINE static void scales(Columns<S> columns, auto* scale, auto*) {
    *scale = columns.scale_apart();
  }
};

/// Neighbouring columns have different scales, so there is no integer product for these.
template <class S>
void reordered_int4_to_float(const PanelPiece& piece, std::byte* widened, PrefetchShare prefetch) {
  const PanelPiece source = piece;
  Prefetcher<S> prefetcher(prefetch, source.depth / 8 * (kPanelRows / S::kLanes));
  for (int64_t first = 0; first < source.depth; first += 8) {
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      prefetcher.step();
      const Columns<S> columns{source.blocks, source.scales, row};
      const auto codes = columns.word(first / 2);
      MOEMESH_UNROLL
      for (int index = 0; index < 8; ++index) {
        const int scale_at = 2 * source.groups[first + index];
        const auto centred =
            to_floats<S>((codes >> (4 * index)) & 0xfU) - columns.scale_apart(scale_at + 1);
        store(widened + 4 * ((first + index) * kPanelRows + row),
              centred * columns.scale_apart(scale_at));
      }
    }
  }
}

}  // namespace moemesh::cpu
