// MoeCombine: y[t] = sum of weights[t, k] * expert_out[t, k], in float and in the order of k.
#pragma once

#include "moe_common.h"

namespace moe_ascend {

struct CombineArguments {
  GM_ADDR expert_out;
  GM_ADDR expert_ids;
  GM_ADDR weights;
  GM_ADDR y;
};

template <typename In, typename Weight, typename Out>
class Combiner {
 public:
  __aicore__ inline Combiner(const CombineArguments& arguments, const MoeCombineTilingData& tiling,
                             TPipe& pipe)
      : tiling_(tiling),
        expert_out_(global_tensor<In>(arguments.expert_out)),
        expert_ids_(global_tensor<int32_t>(arguments.expert_ids)),
        weights_(global_tensor<Weight>(arguments.weights)),
        y_(global_tensor<Out>(arguments.y)) {
    pipe.InitBuffer(row_in_, kDoubleBuffer, tiling.tile_columns * kSizeOf<In>);
    pipe.InitBuffer(sum_out_, kDoubleBuffer, tiling.tile_columns * kSizeOf<Out>);
    pipe.InitBuffer(term_, tiling.tile_columns * kSizeOf<float>);
    pipe.InitBuffer(sum_, tiling.tile_columns * kSizeOf<float>);
  }

  __aicore__ inline void run() {
    const int32_t tiles = ceil_div(tiling_.hidden, tiling_.tile_columns);
    const int64_t blocks = row_start(tiling_.tokens, tiles);
    for (int64_t block = core_index(); block < blocks; block += block_count()) {
      const int32_t column = static_cast<int32_t>(block % tiles) * tiling_.tile_columns;
      combine(static_cast<int32_t>(block / tiles), column,
              lesser(tiling_.tile_columns, tiling_.hidden - column));
    }
  }

 private:
  __aicore__ inline void combine(int32_t token, int32_t column, int32_t count) {
    const LocalTensor<float> sum = sum_.Get<float>();
    const LocalTensor<float> term = term_.Get<float>();
    Duplicate(sum, 0.0f, count);
    PipeBarrier<PIPE_V>();
    for (int32_t slot = token * tiling_.top_k; slot < (token + 1) * tiling_.top_k; ++slot) {
      // A skipped slot is not read: it may hold anything.
      if (expert_ids_.GetValue(slot) < 0) continue;
      LocalTensor<In> row = row_in_.AllocTensor<In>();
      load(row, expert_out_[row_start(slot, tiling_.hidden) + column], count);
      row_in_.EnQue(row);
      row = row_in_.DeQue<In>();
      widen(term, row, count);
      row_in_.FreeTensor(row);
      PipeBarrier<PIPE_V>();
      Axpy(sum, term, scalar_to_float(weights_.GetValue(slot)), count);
      PipeBarrier<PIPE_V>();
    }

    LocalTensor<Out> result = sum_out_.AllocTensor<Out>();
    narrow(result, sum, count);
    sum_out_.EnQue(result);
    result = sum_out_.DeQue<Out>();
    store(y_[row_start(token, tiling_.hidden) + column], result, count);
    sum_out_.FreeTensor(result);
    PipeBarrier<PIPE_V>();
  }

  const MoeCombineTilingData& tiling_;
  GlobalTensor<In> expert_out_;
  GlobalTensor<int32_t> expert_ids_;
  GlobalTensor<Weight> weights_;
  GlobalTensor<Out> y_;
  TQue<TPosition::VECIN, 1> row_in_;
  TQue<TPosition::VECOUT, 1> sum_out_;
  TBuf<TPosition::VECCALC> term_;
  TBuf<TPosition::VECCALC> sum_;
};

}  // namespace moe_ascend
