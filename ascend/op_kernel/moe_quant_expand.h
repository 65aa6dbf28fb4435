// Turns codes with a scale for each group into float16 weights in UB, a tile at a time.
#pragma once

#include "moe_ffn_blocks.h"

namespace moe_ascend {

constexpr int32_t kBlockHalves = 16;
constexpr int32_t kRepeatHalves = 128;

// Some of a block's outputs, and at most kExpandColumns of their inputs.
struct WeightTile {
  int32_t output;
  int32_t input;
  Rows rows;
};

// The part of a block's columns whose weights this vector core expands. It may be empty.
__aicore__ inline Span own_columns(const Block& block) {
  const int32_t middle = lesser(round_up(ceil_div(block.columns, 2), kBlockFloats), block.columns);
  return GetSubBlockIdx() == 0 ? Span{0, middle} : Span{middle, block.columns};
}

class WeightExpander {
 public:
  __aicore__ inline WeightExpander(const MoeExpertFfnTilingData& tiling, TPipe& pipe)
      : most_rows_(tiling.expand_rows) {
    pipe.InitBuffer(stored_in_, kDoubleBuffer,
                    most_rows_ * (3 * kTileGroups + kExpandColumns * tiling.most_bits / 8));
    pipe.InitBuffer(zero_points_, most_rows_ * kTileGroups * kSizeOf<half>);
    pipe.InitBuffer(blocks_, most_rows_ * kTileGroups * kBlockBytes);
    pipe.InitBuffer(top_bits_, kBlockBytes);
    constexpr int16_t kTopBitOfEachNibble = -0x7778;  // 0x8888
    Duplicate(top_bits_.Get<int16_t>(), kTopBitOfEachNibble, kBlockHalves);
    PipeBarrier<PIPE_V>();
  }

  // The tile that starts at these two, and ends with `outputs_end` at the latest.
  __aicore__ inline WeightTile tile_at(const FfnProjection& projection, int32_t output,
                                       int32_t outputs_end, int32_t input) const {
    const int32_t columns = lesser(kExpandColumns, projection.inputs - input);
    return {output,
            input,
            {lesser(most_rows_, outputs_end - output), columns, round_up(columns, kRepeatHalves)}};
  }

  // weights = (code - zero point) * scale. Only the product is rounded.
  __aicore__ inline void expand(const LocalTensor<half>& weights, const FfnProjection& projection,
                                const Block& block, const WeightTile& tile) {
    const ProjectionTiling& format = projection.tiling;
    const int32_t count = tile.rows.count * tile.rows.pitch;
    LocalTensor<uint8_t> stored = fetch(projection, block, tile);
    const LocalTensor<uint8_t> codes = stored[3 * most_rows_ * kTileGroups];
    if (format.bits == 4) {
      make_signed(codes.ReinterpretCast<int16_t>(), weights.ReinterpretCast<int16_t>(), count / 4);
      Cast(weights, codes.ReinterpretCast<int4b_t>(), RoundMode::CAST_NONE, count);
    } else {
      Cast(weights, codes.ReinterpretCast<int8_t>(), RoundMode::CAST_NONE, count);
    }
    if (format.has_zero_points) {
      const LocalTensor<half> zero_points = zero_points_.Get<half>();
      const int32_t groups = tile.rows.count * kTileGroups;
      Cast(zero_points, zero_points_in(stored), RoundMode::CAST_NONE, groups);
      PipeBarrier<PIPE_V>();
      Adds(zero_points, zero_points, static_cast<half>(-8.0f), groups);
      PipeBarrier<PIPE_V>();
      apply_groups<Apply::kSubtract>(weights, tile.rows, zero_points, format.group_size);
    }
    apply_groups<Apply::kMultiply>(weights, tile.rows, stored.ReinterpretCast<half>(),
                                   format.group_size);
    stored_in_.FreeTensor(stored);
  }

 private:
  __aicore__ inline LocalTensor<int8_t> zero_points_in(const LocalTensor<uint8_t>& stored) const {
    return stored[2 * most_rows_ * kTileGroups].ReinterpretCast<int8_t>();
  }

  // Returns the tile's scales, zero points and codes, in this order.
  __aicore__ inline LocalTensor<uint8_t> fetch(const FfnProjection& projection, const Block& block,
                                               const WeightTile& tile) {
    const ProjectionTiling& format = projection.tiling;
    const Rows& rows = tile.rows;
    const int32_t output = block.column + tile.output;
    const LocalTensor<uint8_t> stored = stored_in_.AllocTensor<uint8_t>();

    const int32_t row_groups = ceil_div(projection.inputs, format.group_size);
    const int64_t first_group = block.expert * format.scales_stride +
                                row_start(output, row_groups) + tile.input / format.group_size;
    const Rows groups{rows.count, ceil_div(rows.columns, format.group_size), kTileGroups};
    load_rows(stored.ReinterpretCast<half>(), groups,
              global_tensor<half>(projection.arguments.scales)[first_group], row_groups);
    if (format.has_zero_points) {
      load_rows(zero_points_in(stored), groups,
                global_tensor<int8_t>(projection.arguments.zero_points)[first_group], row_groups);
    }

    const int32_t per_byte = 8 / format.bits;
    GlobalTensor<uint8_t> codes = global_tensor<uint8_t>(
        projection.arguments.matrices)[block.expert * format.expert_stride +
                                       row_start(output, format.pitch) + tile.input / per_byte];
    if (block.only_reader) codes.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
    load_rows(stored[3 * most_rows_ * kTileGroups],
              {rows.count, rows.columns / per_byte, rows.pitch / per_byte}, codes, format.pitch);
    stored_in_.EnQue(stored);
    return stored_in_.DeQue<uint8_t>();
  }

  // Files hold nibbles from 0 to 15, and Cast takes signed ones. Flipping the top bit subtracts 8.
  // There is no instruction for Xor, which is Or minus And.
  __aicore__ inline void make_signed(const LocalTensor<int16_t>& words,
                                     const LocalTensor<int16_t>& scratch, int32_t count) {
    const auto repeats = static_cast<uint8_t>(ceil_div(count, kRepeatHalves));
    const BinaryRepeatParams with_one_block(1, 1, 0, 8, 8, 0);
    const uint64_t lanes = kRepeatHalves;
    Or(scratch, words, top_bits_.Get<int16_t>(), lanes, repeats, with_one_block);
    PipeBarrier<PIPE_V>();
    And(words, words, top_bits_.Get<int16_t>(), lanes, repeats, with_one_block);
    PipeBarrier<PIPE_V>();
    Sub(words, scratch, words, count);
    PipeBarrier<PIPE_V>();
  }

  // Each weight meets its group's value. A repeat takes one whole group of a row, or else one block
  // from each of eight groups.
  template <Apply kind>
  __aicore__ inline void apply_groups(const LocalTensor<half>& weights, const Rows& rows,
                                      const LocalTensor<half>& values, int32_t group_size) {
    const LocalTensor<half> blocks = blocks_.Get<half>();
    spread(blocks, values, rows.count * kTileGroups);
    PipeBarrier<PIPE_V>();
    const bool whole = group_size == kRepeatHalves;
    const auto block_stride = static_cast<uint8_t>(whole ? 1 : group_size / kBlockHalves);
    const auto row_stride = static_cast<uint8_t>(rows.pitch / kBlockHalves);
    const BinaryRepeatParams params(block_stride, block_stride, whole ? 0 : 1, row_stride,
                                    row_stride, kTileGroups);
    const int32_t groups = ceil_div(rows.columns, group_size);
    for (int32_t group = 0; group < groups; group += whole ? 1 : 8) {
      const uint64_t lanes = whole ? kRepeatHalves : lesser(8, groups - group) * kBlockHalves;
      for (int32_t block = 0; block < block_stride; ++block) {
        apply_in_place<kind>(weights[group * group_size + block * kBlockHalves],
                             blocks[group * kBlockHalves], lanes, rows.count, params);
      }
    }
    PipeBarrier<PIPE_V>();
  }

  int32_t most_rows_;
  TQue<TPosition::VECIN, 1> stored_in_;
  TBuf<TPosition::VECCALC> zero_points_;
  TBuf<TPosition::VECCALC> blocks_;  // one for each group, filled with its value
  TBuf<TPosition::VECCALC> top_bits_;
};

}  // namespace moe_ascend
