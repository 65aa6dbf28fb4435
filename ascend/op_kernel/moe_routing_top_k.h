// Routing. Cube cores compute the logits of a tile of tokens; vector cores score them, sort each
// row and turn the best scores into weights.
#pragma once

#include "moe_arrays.h"
#include "moe_cube.h"
#include "moe_ring.h"
#include "moe_routing_groups.h"

namespace moe_ascend {

struct RoutingArguments {
  GM_ADDR x;
  GM_ADDR w_gate;
  GM_ADDR logit_bias;
  GM_ADDR select_bias;
  GM_ADDR expert_ids;
  GM_ADDR weights;
  GM_ADDR workspace;
};

template <typename T>
__aicore__ inline void compute_logits(const RoutingArguments& arguments,
                                      const MoeRoutingTilingData& tiling, TileRing& ring,
                                      TPipe& pipe) {
  const GlobalTensor<T> x = global_tensor<T>(arguments.x);
  const Matrix<T> w_gate{global_tensor<T>(arguments.w_gate),
                         tiling.transpose_gate ? tiling.hidden : tiling.experts};
  Multiplier<T, true> multiplier(tiling.cube, pipe);
  const int32_t stride = block_count() * tiling.tile_rows;
  for (int32_t first = group_index() * tiling.tile_rows; first < tiling.tokens; first += stride) {
    const int32_t rows = lesser(tiling.tile_rows, tiling.tokens - first);
    multiplier.multiply({ring.acquire<float>(), tiling.pitch},
                        {x[row_start(first, tiling.hidden)], tiling.hidden}, w_gate,
                        {rows, tiling.experts, tiling.hidden}, tiling.transpose_gate);
    ring.publish();
  }
  multiplier.finish();
  ring.drain();
}

class ExpertChooser {
 public:
  __aicore__ inline ExpertChooser(const RoutingArguments& arguments,
                                  const MoeRoutingTilingData& tiling, TPipe& pipe)
      : tiling_(tiling),
        expert_ids_(global_tensor<int32_t>(arguments.expert_ids)),
        weights_(arguments.weights, tiling.weights_type),
        group_filter_(tiling) {
    const int32_t tile_bytes = tiling.step_rows * tiling.pitch * kSizeOf<float>;
    const int32_t best_bytes = tiling.step_rows * kMaxTopK * kSizeOf<float>;
    // Sort32 wants its operands on 256-byte boundaries, so they come first.
    pipe.InitBuffer(keys_, tile_bytes);
    pipe.InitBuffer(columns_, tile_bytes);
    pipe.InitBuffer(records_, 2 * tile_bytes);
    pipe.InitBuffer(merged_, 2 * tile_bytes);
    pipe.InitBuffer(scores_, tile_bytes);
    pipe.InitBuffer(is_number_, tile_bytes / kBlockBytes);
    pipe.InitBuffer(biases_, 2 * tiling.pitch * kSizeOf<float>);
    pipe.InitBuffer(offsets_, best_bytes);
    pipe.InitBuffer(best_, best_bytes);
    pipe.InitBuffer(logits_in_, kDoubleBuffer, tile_bytes);
    pipe.InitBuffer(ids_out_, kDoubleBuffer, best_bytes);
    pipe.InitBuffer(weights_out_, kDoubleBuffer, best_bytes);
    if (group_filter_.is_needed()) group_filter_.prepare(pipe);
    if (tiling.has_logit_bias) {
      load(logit_bias(), global_tensor<float>(arguments.logit_bias), tiling.experts);
    }
    if (tiling.has_select_bias) {
      load(select_bias(), global_tensor<float>(arguments.select_bias), tiling.experts);
    }
  }

  __aicore__ inline void run(TileRing& ring) {
    const LocalTensor<int32_t> columns = columns_.Get<int32_t>();
    for (int32_t row = 0; row < tiling_.step_rows; ++row) {
      CreateVecIndex(columns[row * tiling_.pitch], 0, tiling_.pitch);
    }

    const int32_t stride = block_count() * tiling_.tile_rows;
    for (int32_t first = group_index() * tiling_.tile_rows; first < tiling_.tokens;
         first += stride) {
      const GlobalTensor<float> logits = ring.take<float>();
      const Span own = own_half(lesser(tiling_.tile_rows, tiling_.tokens - first));
      for (int32_t row = own.begin; row < own.end; row += tiling_.step_rows) {
        const int32_t rows = lesser(tiling_.step_rows, own.end - row);
        rate_experts(logits[row_start(row, tiling_.pitch)], {rows, tiling_.experts, tiling_.pitch});
        choose(first + row, rows);
        weigh(first + row, rows);
      }
      ring.release();
    }
  }

 private:
  static constexpr int32_t kRunRecords = 32;  // what Sort32 sorts at once
  static constexpr int32_t kMergeWays = 4;
  static constexpr int32_t kRecordFloats = 2;  // a key and its column

  __aicore__ inline LocalTensor<float> logit_bias() { return biases_.Get<float>(); }
  __aicore__ inline LocalTensor<float> select_bias() { return logit_bias()[tiling_.pitch]; }

  // The room of the sort, while that does not run.
  __aicore__ inline SpareTiles spare() {
    const int32_t tile = tiling_.step_rows * tiling_.pitch;
    return {records_.Get<float>(), records_.Get<float>()[tile], merged_.Get<float>(),
            merged_.Get<float>()[tile]};
  }

  // Fills scores_, and keys_ with what the experts are ranked by. Every score rises with its logit,
  // so that is the logits, where rounding has made no ties, unless scores are added to something.
  __aicore__ inline void rate_experts(const GlobalTensor<float>& source, const Rows& rows) {
    LocalTensor<float> tile = logits_in_.AllocTensor<float>();
    load_rows(tile, rows, source, rows.pitch);
    logits_in_.EnQue(tile);  // the biases were loaded earlier, so this covers them too
    tile = logits_in_.DeQue<float>();
    if (tiling_.has_logit_bias) apply_columns<Apply::kAdd>(tile, rows, logit_bias());
    make_keys(tile, rows);
    score_rows(tiling_.score, scores_.Get<float>(), keys_.Get<float>(), rows, spare());

    const bool sums_scores = group_filter_.is_needed() && tiling_.group_score == GroupScore::kTop2;
    if (tiling_.has_select_bias || sums_scores) {
      Muls(tile, scores_.Get<float>(), 1.0f, rows.count * rows.pitch);
      PipeBarrier<PIPE_V>();
      if (tiling_.has_select_bias) apply_columns<Apply::kAdd>(tile, rows, select_bias());
      make_keys(tile, rows);
    }
    logits_in_.FreeTensor(tile);
    if (group_filter_.is_needed()) group_filter_.apply(keys_.Get<float>(), rows.count, spare());
  }

  // Makes every value finite, NaN the lowest, and pads the rows with -inf. Padding then sorts
  // behind every expert, so a row of NaN still gets distinct valid ids.
  __aicore__ inline void make_keys(const LocalTensor<float>& values, const Rows& rows) {
    const int32_t elements = rows.count * rows.pitch;
    const LocalTensor<float> keys = keys_.Get<float>();
    Duplicate(keys_.Get<int32_t>(), kMinusInfinityBits, elements);
    PipeBarrier<PIPE_V>();
    const UnaryRepeatParams params(1, 1, repeat_stride(rows), repeat_stride(rows));
    for (int32_t column = 0; column < rows.columns; column += kRepeatFloats) {
      const uint64_t lanes = lesser(kRepeatFloats, rows.columns - column);
      Maxs(keys[column], values[column], -kLargestFloat, lanes, static_cast<uint8_t>(rows.count),
           params);
    }
    PipeBarrier<PIPE_V>();

    const LocalTensor<uint8_t> is_number = is_number_.Get<uint8_t>();
    Compare(is_number, keys, keys, CMPMODE::EQ, elements);
    PipeBarrier<PIPE_V>();
    Select(keys, is_number, keys, -kLargestFloat, SELMODE::VSEL_TENSOR_SCALAR_MODE, elements);
    PipeBarrier<PIPE_V>();
    Mins(keys, keys, kLargestFloat, elements);
    PipeBarrier<PIPE_V>();
  }

  // Returns records in which each row starts with its best kMaxTopK. Sort32 and MrgSort are stable,
  // so ties go to the lower id.
  __aicore__ inline LocalTensor<float> sort_rows(int32_t rows) {
    LocalTensor<float> from = records_.Get<float>();
    LocalTensor<float> to = merged_.Get<float>();
    Sort32(from, keys_.Get<float>(), columns_.Get<uint32_t>(), rows * tiling_.pitch / kRunRecords);
    PipeBarrier<PIPE_V>();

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
    if (lists == 1) {  // MrgSort takes two or more
      Adds(to.ReinterpretCast<int32_t>(), from.ReinterpretCast<int32_t>(), 0,
           kMaxTopK * kRecordFloats);
      return;
    }
    const int32_t last = (lists - 1) * run_floats;
    const MrgSortSrcList<float> sources(from, from[run_floats], from[lesser(2 * run_floats, last)],
                                        from[last]);
    const uint16_t lengths[kMergeWays] = {kMaxTopK, kMaxTopK, kMaxTopK, kMaxTopK};
    MrgSort(to, sources, MrgSort4Info(lengths, false, static_cast<uint16_t>((1 << lists) - 1), 1));
  }

  // Stores the ids, and leaves in offsets_ where their scores lie in their rows.
  __aicore__ inline void choose(int32_t token, int32_t rows) {
    constexpr uint32_t kHeadFloats = kMaxTopK * kRecordFloats;
    const LocalTensor<float> records = sort_rows(rows);
    const GatherMaskParams params(
        1, static_cast<uint16_t>(rows),
        static_cast<uint16_t>(tiling_.pitch * kRecordFloats / kBlockFloats), 0);
    uint64_t kept = 0;
    LocalTensor<int32_t> ids = ids_out_.AllocTensor<int32_t>();
    GatherMask(ids, records.ReinterpretCast<int32_t>(), kOddElements, true, kHeadFloats, params,
               kept);
    PipeBarrier<PIPE_V>();
    Muls(offsets_.Get<int32_t>(), ids, kSizeOf<float>, rows * kMaxTopK);
    ids_out_.EnQue(ids);
    ids = ids_out_.DeQue<int32_t>();
    store_rows(expert_ids_[row_start(token, tiling_.top_k)], tiling_.top_k, ids, best_rows(rows));
    ids_out_.FreeTensor(ids);
    PipeBarrier<PIPE_V>();
  }

  __aicore__ inline void weigh(int32_t token, int32_t rows) {
    const LocalTensor<float> best = best_.Get<float>();
    for (int32_t row = 0; row < rows; ++row) {
      Gather(best[row * kMaxTopK], scores_.Get<float>(), offsets_.Get<uint32_t>()[row * kMaxTopK],
             row * tiling_.pitch * kSizeOf<float>, tiling_.top_k);
    }
    PipeBarrier<PIPE_V>();
    if (tiling_.renormalize) {
      normalize_rows(best, best_rows(rows), tiling_.epsilon, spare());
      PipeBarrier<PIPE_V>();
    }
    Muls(best, best, tiling_.scale, rows * kMaxTopK);
    PipeBarrier<PIPE_V>();

    LocalTensor<float> weights = weights_out_.AllocTensor<float>();
    weights_.narrow(weights, best, rows * kMaxTopK);
    weights_out_.EnQue(weights);
    weights = weights_out_.DeQue<float>();
    weights_.store_tile(row_start(token, tiling_.top_k), tiling_.top_k, weights, best_rows(rows));
    weights_out_.FreeTensor(weights);
  }

  __aicore__ inline Rows best_rows(int32_t rows) const { return {rows, tiling_.top_k, kMaxTopK}; }

  const MoeRoutingTilingData& tiling_;
  GlobalTensor<int32_t> expert_ids_;
  FloatArray weights_;
  GroupFilter group_filter_;
  TQue<TPosition::VECIN, 1> logits_in_;
  TQue<TPosition::VECOUT, 1> ids_out_;
  TQue<TPosition::VECOUT, 1> weights_out_;
  TBuf<TPosition::VECCALC> keys_;
  TBuf<TPosition::VECCALC> columns_;
  TBuf<TPosition::VECCALC> records_;
  TBuf<TPosition::VECCALC> merged_;
  TBuf<TPosition::VECCALC> scores_;
  TBuf<TPosition::VECCALC> is_number_;
  TBuf<TPosition::VECCALC> biases_;
  TBuf<TPosition::VECCALC> offsets_;
  TBuf<TPosition::VECCALC> best_;
};

template <typename T>
__aicore__ inline void run_routing(const RoutingArguments& arguments,
                                   const MoeRoutingTilingData& tiling) {
  keep_infinities();
  TPipe pipe;
  TileRing ring(arguments.workspace, tiling.tile_rows * tiling.pitch * kSizeOf<float>);
  if ASCEND_IS_AIC {
    compute_logits<T>(arguments, tiling, ring, pipe);
  }
  if ASCEND_IS_AIV {
    ExpertChooser chooser(arguments, tiling, pipe);
    chooser.run(ring);
  }
}

}  // namespace moe_ascend
