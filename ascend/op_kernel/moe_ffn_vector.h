// The vector cores' end of the FFN's ring: the activation after stage A, and the scatter after
// stage B.
#pragma once

#include "moe_arrays.h"
#include "moe_ffn_activation.h"
#include "moe_ffn_blocks.h"

namespace moe_ascend {

// The rows of a block that are in UB together.
struct Step {
  int32_t expert;
  int32_t row;  // in the order sorted by expert
  int32_t column;
  Rows rows;
};

// Calls taker.take(sums, their Step) for some rows of a block that lies in `slot`.
template <typename Taker>
__aicore__ inline void take_rows(Taker& taker, const GlobalTensor<float>& slot, const Block& block,
                                 const Span& own) {
  for (int32_t row = own.begin; row < own.end; row += taker.step_rows()) {
    // A pitch of whole fractals keeps the rows aligned after they are narrowed to 16 bits.
    const Rows rows{lesser(taker.step_rows(), own.end - row), block.columns,
                    round_up(block.columns, kFractal)};
    taker.take(slot[row_start(row, kSlotColumns)],
               Step{block.expert, block.row + row, block.column, rows});
  }
}

// The same for this core's share of the Cube's next block.
template <typename Taker>
__aicore__ inline void take_block(Taker& taker, TileRing& ring, const Block& block) {
  take_rows(taker, ring.take<float>(), block, own_half(block.rows));
  ring.release();
}

// Turns the Cube's sums into a projection's values: all its scales, then its bias.
class Finisher {
 public:
  // Room for a block's row scales and its bias.
  static constexpr int32_t kVectorFloats = 2 * kMaxBlockColumns;

  __aicore__ inline Finisher(const ProjectionArguments& arguments, const ProjectionTiling& tiling,
                             Element matrix_type)
      : tiling_(tiling),
        quantized_(matrix_type == Element::kInt8),
        row_scales_(global_tensor<float>(arguments.scales)),
        bias_(global_tensor<float>(arguments.bias)),
        scale_(global_tensor<float>(arguments.scale)) {}

  __aicore__ inline void load_vectors(const LocalTensor<float>& vectors, const Step& step) const {
    if (quantized_) {
      load(vectors, row_scales_[step.expert * tiling_.scales_stride + step.column],
           step.rows.columns);
    }
    if (tiling_.has_bias) {
      load(vectors[kMaxBlockColumns], bias_[step.expert * tiling_.bias_stride + step.column],
           step.rows.columns);
    }
  }

  // taker.input_scale(row) is what a row of the other operand stands to be multiplied by.
  template <typename Taker>
  __aicore__ inline void finish(const LocalTensor<float>& tile, const LocalTensor<float>& vectors,
                                const Step& step, const Taker& taker) const {
    const Rows& rows = step.rows;
    if (quantized_) {
      Cast(tile, tile.ReinterpretCast<int32_t>(), RoundMode::CAST_RINT, rows.count * rows.pitch);
      PipeBarrier<PIPE_V>();
      apply_columns<Apply::kMultiply>(tile, rows, vectors);
      PipeBarrier<PIPE_V>();
    }
    if (tiling_.has_scale || taker.scales_input()) {
      const float scale = tiling_.has_scale ? scale_.GetValue(step.expert) : 1.0f;
      for (int32_t i = 0; i < rows.count; ++i) {
        Muls(tile[i * rows.pitch], tile[i * rows.pitch], scale * taker.input_scale(step.row + i),
             rows.columns);
      }
      PipeBarrier<PIPE_V>();
    }
    if (tiling_.has_bias) {
      apply_columns<Apply::kAdd>(tile, rows, vectors[kMaxBlockColumns]);
      PipeBarrier<PIPE_V>();
    }
  }

 private:
  const ProjectionTiling& tiling_;
  bool quantized_;
  GlobalTensor<float> row_scales_;
  GlobalTensor<float> bias_;
  GlobalTensor<float> scale_;
};

class Activator {
 public:
  __aicore__ inline Activator(const FfnArguments& arguments, const MoeExpertFfnTilingData& tiling,
                              TPipe& pipe)
      : tiling_(tiling),
        tile_floats_(tiling.step_rows * kMaxBlockColumns),
        gate_(arguments.gate, tiling.gate, tiling.matrix_type),
        up_(arguments.up, tiling.up, tiling.matrix_type),
        weights_(arguments.weights, tiling.weights_type),
        row_slots_(global_tensor<int32_t>(arguments.workspace + tiling.row_slots_at)),
        token_scales_(global_tensor<float>(arguments.workspace + tiling.token_scales_at)),
        results_(tiling.matrix_type == Element::kBfloat16
                     ? FloatArray(arguments.workspace + tiling.activations_at, Element::kBfloat16)
                     : FloatArray(arguments.workspace + tiling.unscaled_at, Element::kFloat32)) {
    pipe.InitBuffer(sums_in_, kDoubleBuffer,
                    2 * (tile_floats_ + Finisher::kVectorFloats) * kSizeOf<float>);
    pipe.InitBuffer(tile_out_, kDoubleBuffer, tile_floats_ * kSizeOf<float>);
    pipe.InitBuffer(spare_, 2 * tile_floats_ * kSizeOf<float>);
  }

  __aicore__ inline int32_t step_rows() const { return tiling_.step_rows; }

  __aicore__ inline void take(const GlobalTensor<float>& source, const Step& step) {
    const int32_t count = step.rows.count * step.rows.pitch;
    LocalTensor<float> sums = fetch(source, step);
    const bool interleaved = tiling_.up.order == Order::kInterleaved;
    const LocalTensor<float> gate = interleaved ? spare_.Get<float>() : sums;
    const LocalTensor<float> up = gate[tile_floats_];
    const LocalTensor<float> scratch = interleaved ? sums : spare_.Get<float>();
    if (interleaved) part_columns(gate, up, sums, count);

    const LocalTensor<float> vectors = sums[2 * tile_floats_];
    up_.finish(up, vectors, step, *this);
    if (tiling_.gated) gate_.finish(gate, vectors[Finisher::kVectorFloats], step, *this);
    activate(tiling_, {gate, up, scratch, scratch[tile_floats_], count});

    LocalTensor<float> result = tile_out_.AllocTensor<float>();
    results_.narrow(result, up, count);
    sums_in_.FreeTensor(sums);
    tile_out_.EnQue(result);
    result = tile_out_.DeQue<float>();
    results_.store_tile(row_start(step.row, tiling_.width) + step.column, tiling_.width, result,
                        step.rows);
    tile_out_.FreeTensor(result);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline bool scales_input() const {
    return tiling_.weight_input || tiling_.scales_tokens;
  }

  // The projections are linear, so weighting their float results equals weighting x.
  __aicore__ inline float input_scale(int32_t row) const {
    const int32_t slot = row_slots_.GetValue(row);
    return (tiling_.scales_tokens ? token_scales_.GetValue(slot / tiling_.top_k) : 1.0f) *
           (tiling_.weight_input ? weights_.value(slot) : 1.0f);
  }

 private:
  // Returns the tiles of gate and up, and behind them the vectors of up and gate.
  __aicore__ inline LocalTensor<float> fetch(const GlobalTensor<float>& source, const Step& step) {
    const Rows& rows = step.rows;
    const LocalTensor<float> sums = sums_in_.AllocTensor<float>();
    if (tiling_.up.order == Order::kInterleaved) {
      load_rows(sums, {rows.count, 2 * rows.columns, 2 * rows.pitch}, source, kSlotColumns);
    } else {
      if (tiling_.gated) load_rows(sums, rows, source, kSlotColumns);
      load_rows(sums[tile_floats_], rows, source[kMaxBlockColumns], kSlotColumns);
    }
    up_.load_vectors(sums[2 * tile_floats_], step);
    if (tiling_.gated) gate_.load_vectors(sums[2 * tile_floats_ + Finisher::kVectorFloats], step);
    sums_in_.EnQue(sums);
    return sums_in_.DeQue<float>();
  }

  __aicore__ inline static void part_columns(const LocalTensor<float>& even,
                                             const LocalTensor<float>& odd,
                                             const LocalTensor<float>& mixed, int32_t pairs) {
    const GatherMaskParams params(1, static_cast<uint16_t>(ceil_div(2 * pairs, kRepeatFloats)),
                                  kRepeatFloats / kBlockFloats, 0);
    uint64_t kept = 0;
    GatherMask(even, mixed, kEvenElements, false, 0, params, kept);
    GatherMask(odd, mixed, kOddElements, false, 0, params, kept);
    PipeBarrier<PIPE_V>();
  }

  const MoeExpertFfnTilingData& tiling_;
  int32_t tile_floats_;
  Finisher gate_;
  Finisher up_;
  FloatArray weights_;
  GlobalTensor<int32_t> row_slots_;
  GlobalTensor<float> token_scales_;
  FloatArray results_;
  TQue<TPosition::VECIN, 1> sums_in_;
  TQue<TPosition::VECOUT, 1> tile_out_;
  TBuf<TPosition::VECCALC> spare_;
};

class Scatterer {
 public:
  __aicore__ inline Scatterer(const FfnArguments& arguments, const MoeExpertFfnTilingData& tiling,
                              TPipe& pipe)
      : tiling_(tiling),
        tile_floats_(tiling.step_rows * kMaxBlockColumns),
        down_(arguments.down, tiling.down, tiling.matrix_type),
        expert_out_(arguments.expert_out, tiling.out_type),
        row_slots_(global_tensor<int32_t>(arguments.workspace + tiling.row_slots_at)),
        row_scales_(global_tensor<float>(arguments.workspace + tiling.row_scales_at)) {
    pipe.InitBuffer(sums_in_, kDoubleBuffer,
                    (tile_floats_ + Finisher::kVectorFloats) * kSizeOf<float>);
    pipe.InitBuffer(tile_out_, kDoubleBuffer, tile_floats_ * kSizeOf<float>);
  }

  __aicore__ inline int32_t step_rows() const { return tiling_.step_rows; }

  __aicore__ inline void take(const GlobalTensor<float>& source, const Step& step) {
    const Rows& rows = step.rows;
    LocalTensor<float> sums = sums_in_.AllocTensor<float>();
    load_rows(sums, rows, source, kSlotColumns);
    down_.load_vectors(sums[tile_floats_], step);
    sums_in_.EnQue(sums);
    sums = sums_in_.DeQue<float>();
    down_.finish(sums, sums[tile_floats_], step, *this);

    LocalTensor<float> result = tile_out_.AllocTensor<float>();
    expert_out_.narrow(result, sums, rows.count * rows.pitch);
    sums_in_.FreeTensor(sums);
    tile_out_.EnQue(result);
    result = tile_out_.DeQue<float>();
    for (int32_t i = 0; i < rows.count; ++i) {
      const int32_t slot = row_slots_.GetValue(step.row + i);
      expert_out_.store_row(row_start(slot, tiling_.hidden) + step.column, result, i * rows.pitch,
                            rows.columns);
    }
    tile_out_.FreeTensor(result);
  }

  __aicore__ inline bool scales_input() const { return tiling_.matrix_type != Element::kBfloat16; }

  __aicore__ inline float input_scale(int32_t row) const {
    return scales_input() ? row_scales_.GetValue(row) : 1.0f;
  }

 private:
  const MoeExpertFfnTilingData& tiling_;
  int32_t tile_floats_;
  Finisher down_;
  FloatArray expert_out_;
  GlobalTensor<int32_t> row_slots_;
  GlobalTensor<float> row_scales_;
  TQue<TPosition::VECIN, 1> sums_in_;
  TQue<TPosition::VECOUT, 1> tile_out_;
};

}  // namespace moe_ascend
