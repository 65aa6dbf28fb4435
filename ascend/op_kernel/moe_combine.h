// y[t] = addend[t] + the sum of weights[t, k] * terms[t, k], in float and in the order of k. With
// one term and no weights, it adds two arrays or converts one.
#pragma once

#include "moe_arrays.h"

namespace moe_ascend {

struct CombineArguments {
  GM_ADDR terms;
  GM_ADDR expert_ids;
  GM_ADDR weights;
  GM_ADDR addend;
  GM_ADDR y;
};

class Combiner {
 public:
  __aicore__ inline Combiner(const CombineArguments& arguments, const MoeCombineTilingData& tiling,
                             TPipe& pipe)
      : tiling_(tiling),
        terms_(arguments.terms, tiling.terms_type),
        expert_ids_(arguments.expert_ids, tiling.id_words),
        weights_(arguments.weights, tiling.weights_type),
        addend_(arguments.addend, tiling.terms_type),
        y_(arguments.y, tiling.y_type) {
    const int32_t bytes = tiling.tile_columns * kSizeOf<float>;
    pipe.InitBuffer(row_in_, kDoubleBuffer, bytes);
    pipe.InitBuffer(sum_out_, kDoubleBuffer, bytes);
    pipe.InitBuffer(term_, bytes);
    pipe.InitBuffer(sum_, bytes);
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
    const bool has_ids = tiling_.id_words != 0;
    // Adding to -0 changes no bit of a converted value. A token without experts gets +0.
    Duplicate(sum, has_ids ? 0.0f : -0.0f, count);
    PipeBarrier<PIPE_V>();
    for (int32_t slot = token * tiling_.top_k; slot < (token + 1) * tiling_.top_k; ++slot) {
      // A skipped slot is not read: it may hold anything.
      const int32_t id = has_ids ? expert_ids_.value(slot) : 0;
      if (id >= 0) {
        add_term(terms_, row_start(slot, tiling_.hidden) + column,
                 tiling_.has_weights ? weights_.value(slot) : 1.0f, count);
      } else if (id != -1 && tiling_.bad_ids == BadIds::kGiveNan) {
        Duplicate(sum_.Get<int32_t>(), kNanBits, count);
        PipeBarrier<PIPE_V>();
      }
    }
    const int64_t first = row_start(token, tiling_.hidden) + column;
    if (tiling_.has_addend) add_term(addend_, first, 1.0f, count);

    LocalTensor<float> result = sum_out_.AllocTensor<float>();
    y_.narrow(result, sum, count);
    sum_out_.EnQue(result);
    result = sum_out_.DeQue<float>();
    y_.store_row(first, result, 0, count);
    sum_out_.FreeTensor(result);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void add_term(const FloatArray& array, int64_t first, float weight,
                                  int32_t count) {
    LocalTensor<float> row = row_in_.AllocTensor<float>();
    array.load_tile(row, {1, count, tiling_.tile_columns}, first, count);
    row_in_.EnQue(row);
    row = row_in_.DeQue<float>();
    array.widen(term_.Get<float>(), row, count);
    row_in_.FreeTensor(row);
    PipeBarrier<PIPE_V>();
    Axpy(sum_.Get<float>(), term_.Get<float>(), weight, count);
    PipeBarrier<PIPE_V>();
  }

  const MoeCombineTilingData& tiling_;
  FloatArray terms_;
  IdArray expert_ids_;
  FloatArray weights_;
  FloatArray addend_;
  FloatArray y_;
  TQue<TPosition::VECIN, 1> row_in_;
  TQue<TPosition::VECOUT, 1> sum_out_;
  TBuf<TPosition::VECCALC> term_;
  TBuf<TPosition::VECCALC> sum_;
};

__aicore__ inline void run_combine(const CombineArguments& arguments,
                                   const MoeCombineTilingData& tiling) {
  keep_infinities();
  TPipe pipe;
  Combiner combiner(arguments, tiling, pipe);
  combiner.run();
}

}  // namespace moe_ascend
