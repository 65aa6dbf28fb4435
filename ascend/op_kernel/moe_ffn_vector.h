// The vector cores' part of MoeExpertFfn: SwiGLU after stage A, and the scatter after stage B.
//
// SwiGLU can pass float16's 65504 although the result fits. A row's maximum is not known until all
// its tiles are done, so each tile is first divided by a power of two of its own, almost always 1.
// Between the stages the rare rows with other scales are levelled to their largest, and stage B
// multiplies it back. bfloat16 has float's range and needs none of this.
#pragma once

#include "moe_cube.h"
#include "moe_ffn_blocks.h"

namespace moe_ascend {

template <typename T, typename Weight, typename Out>
class FfnEpilogues {
 public:
  static constexpr bool kScaled = IsSameType<T, half>::value;

  __aicore__ inline FfnEpilogues(const FfnArguments& arguments,
                                 const MoeExpertFfnTilingData& tiling, TPipe& pipe)
      : arguments_(arguments),
        tiling_(tiling),
        weights_(global_tensor<Weight>(arguments.weights)),
        expert_out_(global_tensor<Out>(arguments.expert_out)),
        row_slots_(global_tensor<int32_t>(arguments.workspace + tiling.row_slots_at)),
        activations_(global_tensor<T>(arguments.workspace + tiling.activations_at)),
        tile_scales_(global_tensor<float>(arguments.workspace + tiling.tile_scales_at)),
        row_scales_(global_tensor<float>(arguments.workspace + tiling.row_scales_at)) {
    ring_.init(arguments.workspace, 2 * ring_tile_floats(tiling));
    pipe.InitBuffer(tiles_in_, kDoubleBuffer, 2 * step_floats() * kSizeOf<float>);
    pipe.InitBuffer(tile_out_, kDoubleBuffer, step_floats() * kSizeOf<Out>);
    pipe.InitBuffer(scales_out_, kDoubleBuffer, tiling.step_rows * kBlockBytes);
    pipe.InitBuffer(scratch_, step_floats() * kSizeOf<float>);
    pipe.InitBuffer(per_row_, tiling.step_rows * kSizeOf<float>);
  }

  __aicore__ inline void activate() {
    BlockWalk walk(arguments_, tiling_, tiling_.width);
    for (Block block{}; walk.next(block);) {
      const GlobalTensor<float> slot = ring_.take();
      const Span own = own_half(block.rows);
      for (int32_t row = own.begin; row < own.end; row += tiling_.step_rows) {
        activate_rows(slot[row_start(row, kMaxBlockColumns)], step_of(block, row, own.end),
                      block.row + row, block.column, block.column / walk.tile_columns());
      }
      ring_.release();
    }
  }

  __aicore__ inline void level_scales() {
    const BlockWalk walk(arguments_, tiling_, tiling_.width);
    const int32_t pitch = round_up(walk.column_tiles(), kBlockFloats);
    const int32_t step = lesser(tiling_.step_rows, 2 * step_floats() / pitch);
    const int32_t total = walk.total_rows();
    const LocalTensor<float> largest = per_row_.Get<float>();
    for (int32_t first = core_index() * step; first < total; first += 2 * block_count() * step) {
      const Rows rows{lesser(step, total - first), walk.column_tiles(), pitch};
      LocalTensor<float> scales = tiles_in_.AllocTensor<float>();
      load_rows(scales, rows, tile_scales_[row_start(first, tiling_.scale_pitch)],
                tiling_.scale_pitch);
      tiles_in_.EnQue(scales);
      scales = tiles_in_.DeQue<float>();
      reduce_rows<Reduce::kMax>(largest, scales, rows);
      tiles_in_.FreeTensor(scales);
      MOE_FENCE(V_MTE3);
      store(row_scales_[first], largest, rows.count);
      MOE_FENCE(MTE3_S);
      for (int32_t i = 0; i < rows.count; ++i) {
        const float scale = largest.GetValue(i);
        if (scale > 1.0f) level_row(walk, first + i, scale);
      }
      MOE_FENCE(S_V);
    }
  }

  __aicore__ inline void scatter() {
    BlockWalk walk(arguments_, tiling_, tiling_.hidden);
    for (Block block{}; walk.next(block);) {
      const GlobalTensor<float> slot = ring_.take();
      const Span own = own_half(block.rows);
      for (int32_t row = own.begin; row < own.end; row += tiling_.step_rows) {
        scatter_rows(slot[row_start(row, kMaxBlockColumns)], step_of(block, row, own.end),
                     block.row + row, block.column);
      }
      ring_.release();
    }
  }

 private:
  __aicore__ inline int32_t step_floats() const { return tiling_.step_rows * kMaxBlockColumns; }

  // A pitch of whole fractals keeps the rows aligned after they are narrowed to 16 bits.
  __aicore__ inline Rows step_of(const Block& block, int32_t row, int32_t end) const {
    return {lesser(tiling_.step_rows, end - row), block.columns, round_up(block.columns, kFractal)};
  }

  __aicore__ inline void activate_rows(const GlobalTensor<float>& source, const Rows& rows,
                                       int32_t first_row, int32_t column, int32_t tile) {
    const int32_t count = rows.count * rows.pitch;
    LocalTensor<float> gate = tiles_in_.AllocTensor<float>();
    load_rows(gate, rows, source, kMaxBlockColumns);
    load_rows(gate[step_floats()], rows, source[ring_tile_floats(tiling_)], kMaxBlockColumns);
    tiles_in_.EnQue(gate);
    gate = tiles_in_.DeQue<float>();
    const LocalTensor<float> up = gate[step_floats()];

    if (tiling_.weight_input != 0) {
      // The projections are linear, so weighting their float results equals weighting x.
      for (int32_t i = 0; i < rows.count; ++i) {
        const float weight = scalar_to_float(weights_.GetValue(row_slots_.GetValue(first_row + i)));
        Muls(gate[i * rows.pitch], gate[i * rows.pitch], weight, rows.columns);
        Muls(up[i * rows.pitch], up[i * rows.pitch], weight, rows.columns);
      }
      PipeBarrier<PIPE_V>();
    }
    logistic_denominator(scratch_.Get<float>(), gate, count);
    PipeBarrier<PIPE_V>();
    Div(gate, gate, scratch_.Get<float>(), count);
    PipeBarrier<PIPE_V>();
    Mul(gate, gate, up, count);
    PipeBarrier<PIPE_V>();
    if constexpr (kScaled) {
      scale_into_range(gate, rows, tile_scales_[row_start(first_row, tiling_.scale_pitch) + tile]);
    }

    LocalTensor<T> result = tile_out_.AllocTensor<T>();
    narrow(result, gate, count);
    tiles_in_.FreeTensor(gate);
    tile_out_.EnQue(result);
    result = tile_out_.DeQue<T>();
    store_rows(activations_[row_start(first_row, tiling_.width) + column], tiling_.width, result,
               rows);
    tile_out_.FreeTensor(result);
  }

  // Divides each row by the least power of two that brings it under 2^15, and records that.
  __aicore__ inline void scale_into_range(const LocalTensor<float>& tile, const Rows& rows,
                                          const GlobalTensor<float>& record) {
    constexpr float kTopBinade = 16384.0f;
    constexpr uint32_t kMantissaBits = 23;
    const LocalTensor<float> scale = per_row_.Get<float>();
    const LocalTensor<uint32_t> scale_bits = per_row_.Get<uint32_t>();
    Abs(scratch_.Get<float>(), tile, rows.count * rows.pitch);
    PipeBarrier<PIPE_V>();
    reduce_rows<Reduce::kMax>(scale, scratch_.Get<float>(), rows);
    PipeBarrier<PIPE_V>();
    Maxs(scale, scale, kTopBinade, rows.count);
    PipeBarrier<PIPE_V>();
    ShiftRight(scale_bits, scale_bits, kMantissaBits, rows.count);
    PipeBarrier<PIPE_V>();
    ShiftLeft(scale_bits, scale_bits, kMantissaBits, rows.count);
    PipeBarrier<PIPE_V>();
    Muls(scale, scale, 1.0f / kTopBinade, rows.count);
    PipeBarrier<PIPE_V>();

    LocalTensor<float> blocks = scales_out_.AllocTensor<float>();
    spread(blocks, scale, rows.count);
    PipeBarrier<PIPE_V>();
    apply_rows<Apply::kDivide>(tile, rows, blocks);
    PipeBarrier<PIPE_V>();
    scales_out_.EnQue(blocks);
    blocks = scales_out_.DeQue<float>();
    store_rows(record, tiling_.scale_pitch, blocks, Rows{rows.count, 1, kBlockFloats});
    scales_out_.FreeTensor(blocks);
  }

  __aicore__ inline void level_row(const BlockWalk& walk, int32_t row, float row_scale) {
    const LocalTensor<float> wide = scratch_.Get<float>();
    for (int32_t tile = 0; tile < walk.column_tiles(); ++tile) {
      const float scale = tile_scales_.GetValue(row_start(row, tiling_.scale_pitch) + tile);
      const int32_t column = tile * walk.tile_columns();
      const int32_t count = lesser(walk.tile_columns(), tiling_.width - column);
      const GlobalTensor<T> place = activations_[row_start(row, tiling_.width) + column];
      LocalTensor<T> values = tiles_in_.AllocTensor<T>();
      load(values, place, count);
      tiles_in_.EnQue(values);
      values = tiles_in_.DeQue<T>();
      widen(wide, values, count);
      tiles_in_.FreeTensor(values);
      PipeBarrier<PIPE_V>();
      Muls(wide, wide, scale / row_scale, count);
      PipeBarrier<PIPE_V>();

      LocalTensor<T> result = tile_out_.AllocTensor<T>();
      narrow(result, wide, count);
      tile_out_.EnQue(result);
      result = tile_out_.DeQue<T>();
      store(place, result, count);
      tile_out_.FreeTensor(result);
      PipeBarrier<PIPE_V>();
    }
  }

  __aicore__ inline void scatter_rows(const GlobalTensor<float>& source, const Rows& rows,
                                      int32_t first_row, int32_t column) {
    LocalTensor<float> tile = tiles_in_.AllocTensor<float>();
    load_rows(tile, rows, source, kMaxBlockColumns);
    tiles_in_.EnQue(tile);
    tile = tiles_in_.DeQue<float>();
    if constexpr (kScaled) {
      for (int32_t i = 0; i < rows.count; ++i) {
        const float scale = row_scales_.GetValue(first_row + i);
        if (scale > 1.0f) Muls(tile[i * rows.pitch], tile[i * rows.pitch], scale, rows.columns);
      }
      PipeBarrier<PIPE_V>();
    }

    LocalTensor<Out> result = tile_out_.AllocTensor<Out>();
    narrow(result, tile, rows.count * rows.pitch);
    tiles_in_.FreeTensor(tile);
    tile_out_.EnQue(result);
    result = tile_out_.DeQue<Out>();
    for (int32_t i = 0; i < rows.count; ++i) {
      const int32_t slot = row_slots_.GetValue(first_row + i);
      store(expert_out_[row_start(slot, tiling_.hidden) + column], result[i * rows.pitch],
            rows.columns);
    }
    tile_out_.FreeTensor(result);
  }

  const FfnArguments& arguments_;
  const MoeExpertFfnTilingData& tiling_;
  GlobalTensor<Weight> weights_;
  GlobalTensor<Out> expert_out_;
  GlobalTensor<int32_t> row_slots_;
  GlobalTensor<T> activations_;
  GlobalTensor<float> tile_scales_;
  GlobalTensor<float> row_scales_;
  TileRing ring_;
  TQue<TPosition::VECIN, 1> tiles_in_;
  TQue<TPosition::VECOUT, 1> tile_out_;
  TQue<TPosition::VECOUT, 1> scales_out_;
  TBuf<TPosition::VECCALC> scratch_;
  TBuf<TPosition::VECCALC> per_row_;
};

}  // namespace moe_ascend
