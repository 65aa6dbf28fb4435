// Quantised weights for few tokens: each vector core multiplies the weights that it expands, so
// they never leave UB.
#pragma once

#include "moe_ffn_vector.h"
#include "moe_quant_expand.h"

namespace moe_ascend {

class VectorMultiplier {
 public:
  __aicore__ inline VectorMultiplier(const FfnStage& stage, TPipe& pipe)
      : stage_(stage), expander_(stage.tiling(), pipe) {
    const int32_t outputs = stage.tiling().expand_rows;
    const int32_t rows = stage.tiling().vector_rows;
    pipe.InitBuffer(x_in_, kDoubleBuffer, rows * kExpandColumns * kSizeOf<half>);
    pipe.InitBuffer(sums_out_, kDoubleBuffer, rows * kMostColumns * kSizeOf<float>);
    pipe.InitBuffer(weights_, outputs * kExpandColumns * kSizeOf<half>);
    pipe.InitBuffer(lanes_, outputs * kRepeatFloats * kSizeOf<float>);
    pipe.InitBuffer(blocks_, outputs * kBlockBytes);
  }

  // The sums reach `taker` through `slot`, where they lie as the Cube would leave them.
  template <typename Taker>
  __aicore__ inline void run(Taker& taker, const GlobalTensor<float>& slot) {
    const int32_t most_rows = stage_.tiling().vector_rows;
    BlockWalk walk = stage_.walk();
    for (Block block{}; walk.next(block);) {
      const Span own = own_columns(block);
      for (int32_t row = 0; row < block.rows && own.begin < own.end; row += most_rows) {
        const Block part{block.expert,
                         block.row + row,
                         lesser(most_rows, block.rows - row),
                         block.column + own.begin,
                         own.end - own.begin,
                         block.only_reader && block.rows <= most_rows};
        for (int32_t i = 0; i < stage_.projections(); ++i) {
          multiply(slot, stage_.projection(i), part);
        }
        MOE_FENCE(MTE3_MTE2);
        take_rows(taker, slot, part, {0, part.rows});
      }
    }
  }

 private:
  static constexpr int32_t kMostColumns = kMaxBlockColumns / 2;

  __aicore__ inline void multiply(const GlobalTensor<float>& slot, const FfnProjection& projection,
                                  const Block& part) {
    LocalTensor<float> sums = sums_out_.AllocTensor<float>();
    Duplicate(sums, 0.0f, part.rows * kMostColumns);
    for (int32_t input = 0; input < projection.inputs; input += kExpandColumns) {
      LocalTensor<half> x = fetch_x(projection, part, input);
      for (int32_t output = 0; output < part.columns; output += stage_.tiling().expand_rows) {
        const WeightTile tile = expander_.tile_at(projection, output, part.columns, input);
        expander_.expand(weights_.Get<half>(), projection, part, tile);
        for (int32_t row = 0; row < part.rows; ++row) {
          add_products(sums[row * kMostColumns + output], x[row * kExpandColumns], tile.rows);
        }
      }
      x_in_.FreeTensor(x);
    }
    sums_out_.EnQue(sums);
    sums = sums_out_.DeQue<float>();
    store_rows(slot[projection.slot_column], kSlotColumns, sums,
               {part.rows, part.columns, kMostColumns});
    sums_out_.FreeTensor(sums);
  }

  __aicore__ inline LocalTensor<half> fetch_x(const FfnProjection& projection, const Block& part,
                                              int32_t input) {
    const LocalTensor<half> x = x_in_.AllocTensor<half>();
    load_rows(x, {part.rows, lesser(kExpandColumns, projection.inputs - input), kExpandColumns},
              stage_.rows_for<half>(projection, part.row)[input], projection.inputs);
    x_in_.EnQue(x);  // redundant: the weights, which are awaited too, are loaded after it
    return x_in_.DeQue<half>();
  }

  // sums[r] += row r of the weights times x. A product of two halves is exact in float. Each row
  // gathers 64 partial sums, and two passes over blocks add those faster than one over repeats.
  __aicore__ inline void add_products(const LocalTensor<float>& sums, const LocalTensor<half>& x,
                                      const Rows& rows) {
    const LocalTensor<float> lanes = lanes_.Get<float>();
    const int32_t padded_rows = round_up(rows.count, kBlockFloats);
    const BinaryRepeatParams params(1, 1, 1, 8, static_cast<uint8_t>(rows.pitch / kBlockHalves), 0);
    Duplicate(lanes, 0.0f, padded_rows * kRepeatFloats);
    PipeBarrier<PIPE_V>();
    for (int32_t column = 0; column < rows.columns; column += kRepeatFloats) {
      const uint64_t count = lesser(kRepeatFloats, rows.columns - column);
      MulAddDst(lanes, weights_.Get<half>()[column], x[column], count,
                static_cast<uint8_t>(rows.count), params);
      PipeBarrier<PIPE_V>();
    }
    BlockReduceSum(blocks_.Get<float>(), lanes, padded_rows, kRepeatFloats, 1, 1, 8);
    PipeBarrier<PIPE_V>();
    BlockReduceSum(lanes, blocks_.Get<float>(), padded_rows / kBlockFloats, kRepeatFloats, 1, 1, 8);
    PipeBarrier<PIPE_V>();
    Add(sums, sums, lanes, rows.count);
    PipeBarrier<PIPE_V>();
  }

  const FfnStage& stage_;
  WeightExpander expander_;
  TQue<TPosition::VECIN, 1> x_in_;
  TQue<TPosition::VECOUT, 1> sums_out_;
  TBuf<TPosition::VECCALC> weights_;
  TBuf<TPosition::VECCALC> lanes_;
  TBuf<TPosition::VECCALC> blocks_;
};

}  // namespace moe_ascend
