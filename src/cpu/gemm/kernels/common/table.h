#pragma once

#include "cpu/gemm/kernels/common/bfloat16_tiles.h"
#include "cpu/gemm/kernels/common/float_tiles.h"
#include "cpu/gemm/kernels/common/int8_activations.h"
#include "cpu/gemm/kernels/common/int8_tiles.h"
#include "cpu/gemm/kernels/common/repack.h"
#include "cpu/gemm/kernels/common/rows.h"
#include "cpu/gemm/kernels/common/rowwise_tiles.h"

// Builds an instruction set's KernelSet at compile time.
namespace moemesh::cpu {

/// A new format of integer codes is a decoder and a line here.
template <class S, class Visit>
constexpr void for_each_code_decoder(Visit visit) {
  visit(Q8_0Decoder<S>{});
  visit(Q4_0Decoder<S>{});
  visit(Q4_1Decoder<S>{});
  visit(Q5_0Decoder<S>{});
  visit(Q5_1Decoder<S>{});
  visit(Q3_KDecoder<S>{});
  visit(Q4_KDecoder<S>{});
  visit(Q5_KDecoder<S>{});
  visit(Q6_KDecoder<S>{});
  visit(Iq4NlDecoder<S>{});
  visit(Iq4XsDecoder<S>{});
  visit(Mxfp4Decoder<S>{});
  visit(Mxfp4HfDecoder<S>{});
  visit(Int4CtDecoder<S>{});
}

template <class Tiles, int MostTokens, int LeastTokens = (MostTokens + 1) / 2>
constexpr TileSet tile_set() {
  static_assert(MostTokens <= kMostTileTokens);
  return []<int... Index>(std::integer_sequence<int, Index...>) {
    return TileSet{MostTokens, {Tiles::template run<Index + 1>...}, LeastTokens};
  }
  (std::make_integer_sequence<int, MostTokens>{});
}

/// Float32 activations, with weights that `widen` turns into float32.
template <class S>
constexpr GemmKernel widening_float_kernel(WidenFunction widen) {
  return {.input = {prepare_float32<S>, 4 * kDepthUnit, shrink_float32<S>},
          .direct = {},
          .most_direct_tokens = 0,
          .widen = widen,
          .widened_unit_bytes = 4 * kDepthUnit * kPanelRows,
          .widened =
              tile_set<FloatTiles<S, Float32Decoder<S>>, S::kFloatTokens, S::kLeastFloatTokens>(),
          .rowwise = {},
          .spin = spin_float<S>};
}

template <class S, class Decoder>
constexpr void add_float_format(KernelSet& set) {
  FormatKernels& format = set.formats[static_cast<int>(Decoder::kFormat)];
  format.fields = {0, Decoder::kFieldBytes, 0};
  format.repack_rows = repack_field_rows<S, Decoder::kRowBytes, Decoder::kFieldBytes>;
  format.repack_columns = repack_columns<S, Decoder::kRowBytes / kDepthUnit, Decoder::kFieldBytes>;
  format.to_float = widen_values<S, Decoder>;
  // Only decoding that scales each value costs enough to be done once for all tiles.
  format.exact = widening_float_kernel<S>(Decoder::kScalesApart ? format.to_float : nullptr);
  format.exact.direct = tile_set<FloatTiles<S, Decoder>, S::kFloatTokens, S::kLeastFloatTokens>();
  format.exact.most_direct_tokens = 2 * S::kFloatTokens;
  if constexpr (!Decoder::kScalesApart) {
    format.exact.rowwise =
        tile_set<RowwiseTiles<S, FloatRowStep<S, Decoder::kFormat>>, S::kRowwiseTokens>();
  }
}

/// Tiles may replace Int8Tiles for the widened layout, where an instruction set has a better loop.
template <class S, template <class, class> class Tiles = Int8Tiles>
constexpr void add_int8_kernels(KernelSet& set) {
  for_each_code_decoder<S>([&set]<class Decoder>(Decoder) {
    using Widened = WidenedFrom<S, Decoder>;
    set.formats[static_cast<int>(Decoder::kFormat)].int8 = {
        .input = {prepare_int8<S, Decoder::kZero, Decoder::kGroup, kInt16Sums<S, Decoder>,
                               Decoder::kEvensFirst>,
                  sizeof(Int8Block), shrink_int8<S>},
        .direct = tile_set<Int8Tiles<S, Decoder>, S::kDirectInt8Tokens>(),
        .most_direct_tokens = S::kDirectInt8Tokens * (Decoder::kCheap ? S::kCheapDirectTiles : 1),
        .widen = widen_codes<S, Decoder>,
        .widened_unit_bytes = Widened::kRowBytes * kPanelRows,
        .widened = tile_set<Tiles<S, Widened>, S::kInt8Tokens>(),
        .rowwise = {},
        .spin = spin_int8<S, kInt16Sums<S, Decoder>>};
  });
}

/// Everything, for an instruction set with a vector width of its own.
template <class S>
constexpr KernelSet full_kernel_set() {
  KernelSet set;
  set.rows = &kRowKernels<S>;
  add_float_format<S, Float32Decoder<S>>(set);
  add_float_format<S, Float16Decoder<S>>(set);
  add_float_format<S, BFloat16Decoder<S>>(set);
  add_float_format<S, Fp8Decoder<S>>(set);
  for_each_code_decoder<S>([&set]<class Decoder>(Decoder) {
    FormatKernels& format = set.formats[static_cast<int>(Decoder::kFormat)];
    format.fields = {Decoder::kHeadBytes, 4, Decoder::kTailBytes};
    if constexpr (Decoder::kScalesApart) {
      format.repack_rows = repack_field_rows<S, Decoder::kRowBytes, 4>;
    } else {
      format.repack_rows = repack_block_rows<S, Decoder::kValues, Decoder::kRowBytes,
                                             Decoder::kHeadBytes, Decoder::kTailBytes>;
    }
    format.to_float = codes_to_float<S, Decoder>;
    format.exact = widening_float_kernel<S>(format.to_float);
  });
  add_int8_kernels<S>(set);
  return set;
}

/// For an extension that only adds a dot product of bytes.
template <class S, template <class, class> class Tiles = Int8Tiles>
constexpr KernelSet int8_kernel_set() {
  KernelSet set;
  add_int8_kernels<S, Tiles>(set);
  return set;
}

/// For an extension that only adds a dot product of bfloat16 pairs.
template <class S>
constexpr KernelSet bfloat16_kernel_set() {
  KernelSet set;
  GemmKernel& fp8 = set.formats[static_cast<int>(DType::FP8_E4M3)].bfloat16;
  fp8.input = {row_to_bfloat16<S>, 2 * kDepthUnit, shrink_bfloat16<S>};
  fp8.direct = tile_set<BFloat16Tiles<S, DType::FP8_E4M3>, S::kFloatTokens, S::kLeastFloatTokens>();
  fp8.spin = spin_bfloat16<S>;
  GemmKernel& plain = set.formats[static_cast<int>(DType::BFloat16)].bfloat16;
  plain = fp8;
  plain.direct =
      tile_set<BFloat16Tiles<S, DType::BFloat16>, S::kFloatTokens, S::kLeastFloatTokens>();
  plain.rowwise = tile_set<RowwiseTiles<S, BFloat16RowStep<S>>, S::kRowwiseTokens>();
  return set;
}

}  // namespace moemesh::cpu
