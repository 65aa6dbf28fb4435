// MoeRoutingTopK. Cube cores compute the logits of a tile of tokens; vector cores sort each row and
// turn the best logits into weights. Both scores rise with the logit, so the choice is made on the
// logits, where rounding has not yet created ties.
#pragma once

#include "moe_cube.h"

namespace moe_ascend {

struct RoutingArguments {
  GM_ADDR x;
  GM_ADDR w_gate;
  GM_ADDR expert_ids;
  GM_ADDR weights;
  GM_ADDR workspace;
};

template <typename T>
__aicore__ inline void compute_logits(const RoutingArguments& arguments,
                                      const MoeRoutingTilingData& tiling, TPipe& pipe) {
  const GlobalTensor<T> x = global_tensor<T>(arguments.x);
  const GlobalTensor<T> w_gate = global_tensor<T>(arguments.w_gate);
  TileRing ring;
  ring.init(arguments.workspace, tiling.tile_rows * tiling.pitch);
  CubeMatmul<T, true> matmul;
  matmul.SetSubBlockIdx(0);
  matmul.Init(&tiling.cube, &pipe);

  const int32_t stride = block_count() * tiling.tile_rows;
  for (int32_t first = group_index() * tiling.tile_rows; first < tiling.tokens; first += stride) {
    const int32_t rows = lesser(tiling.tile_rows, tiling.tokens - first);
    matmul.SetOrgShape(rows, tiling.experts, tiling.hidden, tiling.hidden, tiling.pitch);
    matmul.SetSingleShape(rows, tiling.experts, tiling.hidden);
    matmul.SetTensorA(x[row_start(first, tiling.hidden)], false);
    matmul.SetTensorB(w_gate, tiling.transpose_gate != 0);
    matmul.template IterateAll<false>(ring.acquire(), 0);
    ring.publish();
  }
  matmul.End();
  ring.drain();
}

template <typename Weight>
class ExpertChooser {
 public:
  __aicore__ inline ExpertChooser(const RoutingArguments& arguments,
                                  const MoeRoutingTilingData& tiling, TPipe& pipe)
      : tiling_(tiling),
        expert_ids_(global_tensor<int32_t>(arguments.expert_ids)),
        weights_(global_tensor<Weight>(arguments.weights)) {
    ring_.init(arguments.workspace, tiling.tile_rows * tiling.pitch);
    const int32_t rows = tiling.step_rows;
    const int32_t tile_bytes = rows * tiling.pitch * kSizeOf<float>;
    // Sort32 wants its operands on 256-byte boundaries, so they come first.
    pipe.InitBuffer(keys_, tile_bytes);
    pipe.InitBuffer(columns_, tile_bytes);
    pipe.InitBuffer(records_, 2 * tile_bytes);
    pipe.InitBuffer(merged_, 2 * tile_bytes);
    pipe.InitBuffer(is_number_, tile_bytes / kBlockBytes);
    pipe.InitBuffer(best_, rows * kMaxTopK * kSizeOf<float>);
    pipe.InitBuffer(scratch_, rows * kMaxTopK * kSizeOf<float>);
    pipe.InitBuffer(per_row_, rows * kSizeOf<float>);
    pipe.InitBuffer(blocks_, rows * kBlockBytes);
    pipe.InitBuffer(logits_in_, kDoubleBuffer, tile_bytes);
    pipe.InitBuffer(ids_out_, kDoubleBuffer, rows * kMaxTopK * kSizeOf<int32_t>);
    pipe.InitBuffer(weights_out_, kDoubleBuffer, rows * kMaxTopK * kSizeOf<Weight>);
  }

  __aicore__ inline void run() {
    const LocalTensor<int32_t> columns = columns_.Get<int32_t>();
    for (int32_t row = 0; row < tiling_.step_rows; ++row) {
      CreateVecIndex(columns[row * tiling_.pitch], 0, tiling_.pitch);
    }

    const int32_t stride = block_count() * tiling_.tile_rows;
    for (int32_t first = group_index() * tiling_.tile_rows; first < tiling_.tokens;
         first += stride) {
      const GlobalTensor<float> logits = ring_.take();
      const Span own = own_half(lesser(tiling_.tile_rows, tiling_.tokens - first));
      for (int32_t row = own.begin; row < own.end; row += tiling_.step_rows) {
        const int32_t rows = lesser(tiling_.step_rows, own.end - row);
        load_keys(logits[row_start(row, tiling_.pitch)], rows);
        choose(first + row, rows);
        weigh(first + row, rows);
      }
      ring_.release();
    }
  }

 private:
  static constexpr float kLargest = 3.402823466e+38f;
  static constexpr int32_t kMinusInfinityBits = -0x800000;
  static constexpr int32_t kRunRecords = 32;  // what Sort32 sorts at once
  static constexpr int32_t kMergeWays = 4;
  static constexpr int32_t kRecordFloats = 2;  // a key and its column

  // Makes every logit finite, NaN the lowest, and pads the rows with -inf. Padding then sorts
  // behind every expert, so a row of NaN still gets distinct valid ids.
  __aicore__ inline void load_keys(const GlobalTensor<float>& source, int32_t count) {
    const Rows rows{count, tiling_.experts, tiling_.pitch};
    const int32_t elements = count * rows.pitch;
    LocalTensor<float> logits = logits_in_.AllocTensor<float>();
    load_rows(logits, rows, source, rows.pitch);
    logits_in_.EnQue(logits);

    const LocalTensor<float> keys = keys_.Get<float>();
    Duplicate(keys_.Get<int32_t>(), kMinusInfinityBits, elements);
    PipeBarrier<PIPE_V>();
    logits = logits_in_.DeQue<float>();
    const UnaryRepeatParams params(1, 1, repeat_stride(rows), repeat_stride(rows));
    for (int32_t column = 0; column < rows.columns; column += kRepeatFloats) {
      const uint64_t lanes = lesser(kRepeatFloats, rows.columns - column);
      Maxs(keys[column], logits[column], -kLargest, lanes, static_cast<uint8_t>(count), params);
    }
    logits_in_.FreeTensor(logits);
    PipeBarrier<PIPE_V>();

    const LocalTensor<uint8_t> is_number = is_number_.Get<uint8_t>();
    Compare(is_number, keys, keys, CMPMODE::EQ, elements);
    PipeBarrier<PIPE_V>();
    Select(keys, is_number, keys, -kLargest, SELMODE::VSEL_TENSOR_SCALAR_MODE, elements);
    PipeBarrier<PIPE_V>();
    Mins(keys, keys, kLargest, elements);
    PipeBarrier<PIPE_V>();
  }

  // Returns records in which each row starts with its best kMaxTopK. Sort32 and MrgSort are stable,
  // so ties go to the lower id.
  __aicore__ inline LocalTensor<float> sort_rows(int32_t rows) {
    LocalTensor<float> from = records_.Get<float>();
    LocalTensor<float> to = merged_.Get<float>();
    Sort32(from, keys_.Get<float>(), columns_.Get<uint32_t>(), rows * tiling_.pitch / kRunRecords);
    PipeBarrier<PIPE_V>();

    // The pitch holds an even number of runs, so no merge is left with a single list.
    int32_t runs = tiling_.experts <= kRunRecords ? 1 : tiling_.pitch / kRunRecords;
    for (int32_t run_floats = kRunRecords * kRecordFloats; runs > 1; run_floats *= kMergeWays) {
      for (int32_t row = 0; row < rows; ++row) {
        for (int32_t run = 0; run < runs; run += kMergeWays) {
          const int32_t at = row * tiling_.pitch * kRecordFloats + run * run_floats;
          merge_heads(to[at], from[at], lesser(kMergeWays, runs - run), run_floats);
        }
      }
      PipeBarrier<PIPE_V>();
      const LocalTensor<float> done = to;
      to = from;
      from = done;
      runs = ceil_div(runs, kMergeWays);
    }
    return from;
  }

  __aicore__ inline static void merge_heads(const LocalTensor<float>& to,
                                            const LocalTensor<float>& from, int32_t lists,
                                            int32_t run_floats) {
    const int32_t last = (lists - 1) * run_floats;
    const MrgSortSrcList<float> sources(from, from[run_floats], from[lesser(2 * run_floats, last)],
                                        from[last]);
    const uint16_t lengths[kMergeWays] = {kMaxTopK, kMaxTopK, kMaxTopK, kMaxTopK};
    MrgSort(to, sources, MrgSort4Info(lengths, false, static_cast<uint16_t>((1 << lists) - 1), 1));
  }

  // Stores the ids, and leaves their logits in best_.
  __aicore__ inline void choose(int32_t token, int32_t rows) {
    constexpr uint8_t kEvenElements = 1;
    constexpr uint8_t kOddElements = 2;
    constexpr uint32_t kHeadFloats = kMaxTopK * kRecordFloats;
    const LocalTensor<float> records = sort_rows(rows);
    const GatherMaskParams params(
        1, static_cast<uint16_t>(rows),
        static_cast<uint16_t>(tiling_.pitch * kRecordFloats / kBlockFloats), 0);
    uint64_t kept = 0;
    GatherMask(best_.Get<float>(), records, kEvenElements, true, kHeadFloats, params, kept);

    LocalTensor<int32_t> ids = ids_out_.AllocTensor<int32_t>();
    GatherMask(ids, records.ReinterpretCast<int32_t>(), kOddElements, true, kHeadFloats, params,
               kept);
    ids_out_.EnQue(ids);
    ids = ids_out_.DeQue<int32_t>();
    store_rows(expert_ids_[row_start(token, tiling_.top_k)], tiling_.top_k, ids, best_rows(rows));
    ids_out_.FreeTensor(ids);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void weigh(int32_t token, int32_t rows) {
    const LocalTensor<float> best = best_.Get<float>();
    if (tiling_.sigmoid != 0) {
      score_by_sigmoid(rows);
    } else {
      score_by_softmax(rows);
    }
    if (tiling_.renormalize != 0) {
      divide_best_by_sum(best, best_rows(rows), tiling_.epsilon);
    }
    Muls(best, best, tiling_.scale, rows * kMaxTopK);
    PipeBarrier<PIPE_V>();

    LocalTensor<Weight> weights = weights_out_.AllocTensor<Weight>();
    narrow(weights, best, rows * kMaxTopK);
    weights_out_.EnQue(weights);
    weights = weights_out_.DeQue<Weight>();
    store_rows(weights_[row_start(token, tiling_.top_k)], tiling_.top_k, weights, best_rows(rows));
    weights_out_.FreeTensor(weights);
  }

  __aicore__ inline void score_by_sigmoid(int32_t rows) {
    const LocalTensor<float> best = best_.Get<float>();
    const LocalTensor<float> denominator = scratch_.Get<float>();
    logistic_denominator(denominator, best, rows * kMaxTopK);
    Duplicate(best, 1.0f, rows * kMaxTopK);
    PipeBarrier<PIPE_V>();
    Div(best, best, denominator, rows * kMaxTopK);
    PipeBarrier<PIPE_V>();
  }

  // Renormalising without an epsilon cancels the sum over all experts, which is then skipped.
  __aicore__ inline void score_by_softmax(int32_t rows) {
    const LocalTensor<float> best = best_.Get<float>();
    const LocalTensor<float> maxima = blocks_.Get<float>();
    reduce_rows<Reduce::kMax>(per_row_.Get<float>(), best, best_rows(rows));
    PipeBarrier<PIPE_V>();
    spread(maxima, per_row_.Get<float>(), rows);
    PipeBarrier<PIPE_V>();
    shifted_exp(best, best_rows(rows), maxima);
    if (tiling_.renormalize == 0 || tiling_.epsilon != 0.0f) {
      const Rows all{rows, tiling_.experts, tiling_.pitch};
      shifted_exp(keys_.Get<float>(), all, maxima);
      divide_best_by_sum(keys_.Get<float>(), all, 0.0f);
    }
  }

  __aicore__ inline static void shifted_exp(const LocalTensor<float>& tile, const Rows& rows,
                                            const LocalTensor<float>& maxima) {
    apply_rows<Apply::kSubtract>(tile, rows, maxima);
    PipeBarrier<PIPE_V>();
    Exp(tile, tile, rows.count * rows.pitch);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void divide_best_by_sum(const LocalTensor<float>& terms, const Rows& rows,
                                            float epsilon) {
    constexpr float kSmallest = 1.175494351e-38f;  // sigmoid scores can all be zero
    const LocalTensor<float> sums = per_row_.Get<float>();
    reduce_rows<Reduce::kSum>(sums, terms, rows);
    PipeBarrier<PIPE_V>();
    Adds(sums, sums, epsilon + kSmallest, rows.count);
    PipeBarrier<PIPE_V>();
    spread(blocks_.Get<float>(), sums, rows.count);
    PipeBarrier<PIPE_V>();
    apply_rows<Apply::kDivide>(best_.Get<float>(), best_rows(rows.count), blocks_.Get<float>());
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline Rows best_rows(int32_t rows) const { return {rows, tiling_.top_k, kMaxTopK}; }

  const MoeRoutingTilingData& tiling_;
  GlobalTensor<int32_t> expert_ids_;
  GlobalTensor<Weight> weights_;
  TileRing ring_;
  TQue<TPosition::VECIN, 1> logits_in_;
  TQue<TPosition::VECOUT, 1> ids_out_;
  TQue<TPosition::VECOUT, 1> weights_out_;
  TBuf<TPosition::VECCALC> keys_;
  TBuf<TPosition::VECCALC> columns_;
  TBuf<TPosition::VECCALC> records_;
  TBuf<TPosition::VECCALC> merged_;
  TBuf<TPosition::VECCALC> is_number_;
  TBuf<TPosition::VECCALC> best_;
  TBuf<TPosition::VECCALC> scratch_;
  TBuf<TPosition::VECCALC> per_row_;
  TBuf<TPosition::VECCALC> blocks_;
};

}  // namespace moe_ascend
