#pragma once

#include <type_traits>

#include "cpu/gemm/kernels/common/apart_decoders.h"
#include "cpu/gemm/kernels/common/bfloat16_tiles.h"
#include "cpu/gemm/kernels/common/codebook_decoders.h"
#include "cpu/gemm/kernels/common/float_tiles.h"
#include "cpu/gemm/kernels/common/int8_activations.h"
#include "cpu/gemm/kernels/common/int8_tiles.h"
#include "cpu/gemm/kernels/common/repack.h"
#include "cpu/gemm/kernels/common/rows.h"
#include "cpu/gemm/kernels/common/rowwise_tiles.h"
#include "cpu/gemm/kernels/common/thin_tiles.h"

// Builds an instruction set's KernelSet at compile time.
namespace moemesh::cpu {

/// Calls add(decoder, its entry of `set`). A new format of integer codes is a decoder and a line
/// here.
template <class S, class Add>
constexpr void for_each_code_decoder(KernelSet& set, Add add) {
  const auto visit = [&]<class Decoder>(Decoder decoder) {
    add(decoder, set.formats[static_cast<int>(Decoder::kFormat)]);
    if constexpr (requires { typename Decoder::Fast; }) {
      add(typename Decoder::Fast{}, set.fast[static_cast<int>(Decoder::kFormat)]);
    }
  };
  visit(Q8_0Decoder<S>{});
  visit(Q4_0Decoder<S>{});
  visit(Q4_1Decoder<S>{});
  visit(Q5_0Decoder<S>{});
  visit(Q5_1Decoder<S>{});
  visit(Q2_KDecoder<S>{});
  visit(Q3_KDecoder<S>{});
  visit(Q4_KDecoder<S>{});
  visit(Q5_KDecoder<S>{});
  visit(Q6_KDecoder<S>{});
  visit(Iq1SDecoder<S>{});
  visit(Iq1MDecoder<S>{});
  visit(Iq2XxsDecoder<S>{});
  visit(Iq2XsDecoder<S>{});
  visit(Iq2SDecoder<S>{});
  visit(Iq3XxsDecoder<S>{});
  visit(Iq3SDecoder<S>{});
  visit(Iq4NlDecoder<S>{});
  visit(Iq4XsDecoder<S>{});
  visit(Mxfp4Decoder<S>{});
  visit(Mxfp4HfDecoder<S>{});
  visit(Nvfp4Decoder<S>{});
  visit(Nvfp4HfDecoder<S>{});
  visit(Int4CtDecoder<S>{});
  visit(Int4ZpDecoder<S>{});
  visit(Int8Decoder<S>{});
}

template <class Tiles, int MostTokens, int LeastTokens = (MostTokens + 1) / 2>
constexpr TileSet tile_set() {
  static_assert(MostTokens <= kMostTileTokens);
  return []<int... Index>(std::integer_sequence<int, Index...>) {
    return TileSet{MostTokens, {Tiles::template run<Index + 1>...}, LeastTokens};
  }
  (std::make_integer_sequence<int, MostTokens>{});
}

template <class S, class Step>
constexpr RowwiseTileSet float_rowwise_tiles() {
  return {tile_set<RowwiseTiles<S, Step>, S::kRowwiseTokens>(), kRowwiseRows, 16};
}

template <class S, class Decoder>
constexpr RowwiseTileSet code_rowwise_tiles() {
  constexpr Format kFormat = format_of(Decoder::kFormat);
  // A codebook's time is all in its entries.
  if constexpr (S::kReadsStoredCodes && kFormat.kind == FormatKind::Blocks &&
                kFormat.fast_bytes == 0) {
    return {tile_set<StoredRowTile<S, Decoder>, 2>(), S::kLanes, 2, true};
  } else {
    return {};
  }
}

/// Float32 activations, with weights that `widen` turns into float32.
template <class S>
constexpr GemmKernel widening_float_kernel(WidenFunction widen) {
  return {.input = {prepare_float32<S>, kDepthUnit, 4 * kDepthUnit, shrink_float32<S>},
          .direct = {},
          .most_direct_tokens = 0,
          .widen = widen,
          .widened_unit_bytes = 4 * kDepthUnit * kPanelRows,
          .widened =
              tile_set<FloatTiles<S, Float32Decoder<S>>, S::kFloatTokens, S::kLeastFloatTokens>(),
          .rowwise = {},
          .matrix = {},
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
    format.exact.rowwise = float_rowwise_tiles<S, FloatRowStep<S, Decoder::kFormat>>();
  }
}

template <class S, class Decoder>
constexpr auto int8_decoder() {
  if constexpr (S::kByteDot == ByteDot::Int16Pairs &&
                requires { typename Decoder::ForInt16Pairs; }) {
    return typename Decoder::ForInt16Pairs{};
  } else {
    return Decoder{};
  }
}

template <class S, class Decoder>
constexpr int most_widened_tokens() {
  if (kMovesSigns<S, Decoder>) return S::kSignedTokens;
  const bool is_capped = Decoder::kGroup < kDepthUnit && S::kTwoGroupTokens < S::kInt8Tokens;
  return is_capped ? S::kTwoGroupTokens : S::kInt8Tokens;
}

/// Tiles may replace Int8Tiles for the widened layout, where an instruction set has a better loop.
/// With `Centres`, they get codes less their zero point.
template <class S, class Stored, template <class, class> class Tiles = Int8Tiles,
          bool Centres = false>
constexpr GemmKernel int8_kernel() {
  using Decoder = decltype(int8_decoder<S, Stored>());
  using Widened = WidenedFrom<S, Decoder>;
  constexpr int kSums = kSumsFor<Decoder>;
  constexpr int kCentre = Centres ? Decoder::kZero : 0;
  constexpr int kWidened = most_widened_tokens<S, Decoder>();
  constexpr int kSetsDirect =
      kMovesSigns<S, Decoder> && S::kDirectInt8Tokens > 0 ? kWidened : S::kDirectInt8Tokens;
  constexpr bool kIsCapped = Decoder::kMostDirectTokens < kSetsDirect;
  constexpr int kDirect = kIsCapped ? Decoder::kMostDirectTokens : kSetsDirect;
  return {
      .input =
          {prepare_int8<S, Decoder::kZero, Decoder::kGroup, kSums, kInt16Sums<S, Decoder>,
                        Decoder::kEvensFirst, Decoder::kJoinsHalves, lane_sharing<S, Decoder>()>,
           kDepthUnit, sizeof(Int8Block<kSums>), shrink_int8<S, kSums>},
      .direct = tile_set<DirectTiles<S, Decoder>, kDirect>(),
      .most_direct_tokens =
          Decoder::kCheap && !kIsCapped ? S::kDirectInt8Tokens * S::kCheapDirectTiles : kDirect,
      .widen = widen_codes<S, Decoder, kCentre>,
      .widened_unit_bytes = Widened::kRowBytes * kPanelRows,
      .widened = tile_set<Tiles<S, Widened>, kWidened>(),
      .rowwise = code_rowwise_tiles<S, Decoder>(),
      .matrix = {},
      .spin = spin_int8<S, kSummedAs<S, Decoder>>};
}

/// How the blocks of a format of codes become a panel.
template <class S, class Block>
constexpr void add_repacking(FormatKernels& format) {
  constexpr Format kFormat = format_of(Block::kFormat);
  if constexpr (!Block::kScalesApart) {
    format.repack_rows = repack_block_rows<S, Block::kValues, Block::kRowBytes, Block::kHeadBytes,
                                           Block::kTailBytes>;
  } else {
    format.repack_rows = repack_field_rows<S, Block::kRowBytes, 4>;
    if constexpr (kFormat.block_bytes == 4) {
      format.repack_columns = repack_columns<S, 4, 4, kFormat.block_values>;
    }
  }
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
  for_each_code_decoder<S>(set, [&set]<class Decoder>(Decoder, FormatKernels& format) {
    format.fields = {Decoder::kHeadBytes, 4, Decoder::kTailBytes};
    if constexpr (Decoder::kLayout == Layout::Packed) add_repacking<S, Decoder>(format);
    if constexpr (requires { typename Decoder::Fast; }) {
      set.fast[static_cast<int>(Decoder::kFormat)].from_compact = compact_to_fast<S, Decoder>;
    }
    format.to_float = codes_to_float<S, Decoder>;
    format.exact = widening_float_kernel<S>(format.to_float);
    format.int8 = int8_kernel<S, Decoder>();
  });
  FormatKernels& reordered = set.formats[static_cast<int>(DType::INT4_REORDERED)];
  reordered.fields = {0, 4, 0};
  add_repacking<S, BlockOf<DType::INT4_REORDERED>>(reordered);
  reordered.to_float = reordered_int4_to_float<S>;
  reordered.exact = widening_float_kernel<S>(reordered.to_float);
  return set;
}

/// For an extension that only adds a dot product of bytes.
template <class S, template <class, class> class Tiles = Int8Tiles, bool Centres = false>
constexpr KernelSet int8_kernel_set() {
  KernelSet set;
  for_each_code_decoder<S>(set, []<class Decoder>(Decoder, FormatKernels& format) {
    format.int8 = int8_kernel<S, Decoder, Tiles, Centres>();
  });
  return set;
}

/// For processors that only add a faster way through the codebooks that are too large to permute.
template <class S>
constexpr KernelSet codebook_kernel_set() {
  KernelSet set;
  for_each_code_decoder<S>(set, []<class Decoder>(Decoder, FormatKernels& format) {
    if constexpr (requires { requires Decoder::kEntries > S::kMostPermutedEntries; }) {
      format.int8 = int8_kernel<S, Decoder>();
    }
  });
  return set;
}

/// For an extension that only adds a dot product of bfloat16 pairs.
template <class S>
constexpr KernelSet bfloat16_kernel_set() {
  KernelSet set;
  GemmKernel& fp8 = set.formats[static_cast<int>(DType::FP8_E4M3)].bfloat16;
  fp8.input = {row_to_bfloat16<S>, kDepthUnit, 2 * kDepthUnit, shrink_bfloat16<S>};
  fp8.direct = tile_set<BFloat16Tiles<S, DType::FP8_E4M3>, S::kFloatTokens, S::kLeastFloatTokens>();
  fp8.spin = spin_bfloat16<S>;
  GemmKernel& plain = set.formats[static_cast<int>(DType::BFloat16)].bfloat16;
  plain = fp8;
  plain.direct =
      tile_set<BFloat16Tiles<S, DType::BFloat16>, S::kFloatTokens, S::kLeastFloatTokens>();
  plain.rowwise = float_rowwise_tiles<S, BFloat16RowStep<S>>();
  return set;
}

}  // namespace moemesh::cpu
