// The first phase of the FFN: a stable counting sort of the slots by expert, shared among the
// vector cores. It leaves each expert's tokens as adjacent rows, ready to be a matmul's operand.
#pragma once

#include "moe_arrays.h"
#include "moe_ffn_blocks.h"

namespace moe_ascend {

class TokenGrouper {
 public:
  // `tokens` are in the Cube's type.
  __aicore__ inline TokenGrouper(const FfnArguments& arguments, GM_ADDR tokens,
                                 const MoeExpertFfnTilingData& tiling, TPipe& pipe)
      : tiling_(tiling),
        tokens_(global_tensor<uint8_t>(tokens)),
        expert_ids_(arguments.expert_ids, tiling.id_words),
        expert_out_(arguments.expert_out, tiling.out_type),
        counts_(global_tensor<int32_t>(arguments.workspace + tiling.counts_at)),
        offsets_(global_tensor<int32_t>(arguments.workspace + tiling.offsets_at)),
        row_slots_(global_tensor<int32_t>(arguments.workspace + tiling.row_slots_at)),
        sorted_x_(global_tensor<uint8_t>(arguments.workspace + tiling.sorted_x_at)) {
    pipe.InitBuffer(totals_, tiling.count_pitch * kSizeOf<int32_t>);
    pipe.InitBuffer(cursors_, tiling.count_pitch * kSizeOf<int32_t>);
    pipe.InitBuffer(slot_numbers_, kSlotsAtOnce * kBlockBytes);
    pipe.InitBuffer(fillers_, 2 * kFillElements * kSizeOf<float>);
    pipe.InitBuffer(counts_in_, kDoubleBuffer, kCountElements * kSizeOf<int32_t>);
    pipe.InitBuffer(copy_, kDoubleBuffer, kCopyBytes);
  }

  __aicore__ inline void run() {
    const bool has_work = core_index() < tiling_.group_cores;
    const int32_t begin = core_index() * tiling_.slots_per_core;
    const Span own{begin, lesser(begin + tiling_.slots_per_core, tiling_.slots)};
    if (has_work) count(own);
    SyncAll();
    if (!has_work) return;

    add_up_counts();
    find_first_rows();
    Duplicate(fillers_.Get<int32_t>(), 0, kFillElements);
    Duplicate(fillers_.Get<int32_t>()[kFillElements], kNanBits, kFillElements);
    MOE_FENCE(V_MTE3);
    for (int32_t slot = own.begin; slot < own.end; slot += kSlotsAtOnce) {
      place({slot, lesser(slot + kSlotsAtOnce, own.end)});
    }
  }

 private:
  static constexpr int32_t kSlotsAtOnce = 256;
  static constexpr int32_t kCopyBytes = 16384;
  static constexpr int32_t kCountElements = 4096;
  static constexpr int32_t kFillElements = 2048;

  __aicore__ inline bool is_expert(int32_t id) const { return id >= 0 && id < tiling_.experts; }

  __aicore__ inline void count(const Span& slots) {
    const LocalTensor<int32_t> counts = totals_.Get<int32_t>();
    Duplicate(counts, 0, tiling_.count_pitch);
    MOE_FENCE(V_S);
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      const int32_t id = expert_ids_.value(slot);
      if (is_expert(id)) counts.SetValue(id, counts.GetValue(id) + 1);
    }
    MOE_FENCE(S_MTE3);
    store(counts_[row_start(core_index(), tiling_.count_pitch)], counts, tiling_.count_pitch);
  }

  // totals_ = the slots of each expert; cursors_ = those of them that earlier cores hold.
  __aicore__ inline void add_up_counts() {
    const int32_t pitch = tiling_.count_pitch;
    const int32_t cores_per_load = kCountElements / pitch;
    const LocalTensor<int32_t> totals = totals_.Get<int32_t>();
    Duplicate(totals, 0, pitch);
    PipeBarrier<PIPE_V>();
    for (int32_t first = 0; first < tiling_.group_cores; first += cores_per_load) {
      const int32_t cores = lesser(cores_per_load, tiling_.group_cores - first);
      LocalTensor<int32_t> counts = counts_in_.AllocTensor<int32_t>();
      load(counts, counts_[row_start(first, pitch)], cores * pitch);
      counts_in_.EnQue(counts);
      counts = counts_in_.DeQue<int32_t>();
      for (int32_t i = 0; i < cores; ++i) {
        if (first + i == core_index()) {
          Adds(cursors_.Get<int32_t>(), totals, 0, pitch);
          PipeBarrier<PIPE_V>();
        }
        Add(totals, totals, counts[i * pitch], pitch);
        PipeBarrier<PIPE_V>();
      }
      counts_in_.FreeTensor(counts);
    }
  }

  // Turns totals_ into each expert's first row, and cursors_ into this core's first row there.
  __aicore__ inline void find_first_rows() {
    const LocalTensor<int32_t> totals = totals_.Get<int32_t>();
    const LocalTensor<int32_t> cursors = cursors_.Get<int32_t>();
    MOE_FENCE(V_S);
    int32_t row = 0;
    for (int32_t expert = 0; expert <= tiling_.experts; ++expert) {
      const int32_t rows = totals.GetValue(expert);
      totals.SetValue(expert, row);
      cursors.SetValue(expert, cursors.GetValue(expert) + row);
      row += rows;
    }
    if (core_index() == 0) {
      MOE_FENCE(S_MTE3);
      store(offsets_, totals, tiling_.experts + 1);
    }
  }

  __aicore__ inline void place(const Span& slots) {
    // Scalar stores from several cores would share cache lines, so slot numbers leave by DMA,
    // each from a block of its own.
    const LocalTensor<int32_t> numbers = slot_numbers_.Get<int32_t>();
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      numbers.SetValue((slot - slots.begin) * kBlockFloats, slot);
    }
    MOE_FENCE(S_MTE3);

    const LocalTensor<int32_t> cursors = cursors_.Get<int32_t>();
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      const int32_t id = expert_ids_.value(slot);
      if (!is_expert(id)) {
        fill_output(slot, id != -1 && tiling_.bad_ids == BadIds::kGiveNan);
        continue;
      }
      const int32_t row = cursors.GetValue(id);
      cursors.SetValue(id, row + 1);
      store(row_slots_[row], numbers[(slot - slots.begin) * kBlockFloats], 1);
      copy_token(row, slot / tiling_.top_k);
    }
    MOE_FENCE(MTE3_S);
  }

  __aicore__ inline void copy_token(int32_t row, int32_t token) {
    const int32_t bytes = tiling_.hidden * (tiling_.matrix_type == Element::kInt8 ? 1 : 2);
    for (int32_t done = 0; done < bytes; done += kCopyBytes) {
      const int32_t count = lesser(kCopyBytes, bytes - done);
      LocalTensor<uint8_t> values = copy_.AllocTensor<uint8_t>();
      load(values, tokens_[row_start(token, bytes) + done], count);
      copy_.EnQue(values);
      values = copy_.DeQue<uint8_t>();
      store(sorted_x_[row_start(row, bytes) + done], values, count);
      copy_.FreeTensor(values);
    }
  }

  __aicore__ inline void fill_output(int32_t slot, bool with_nan) {
    const LocalTensor<float> filler = fillers_.Get<float>()[with_nan ? kFillElements : 0];
    for (int32_t column = 0; column < tiling_.hidden; column += kFillElements) {
      expert_out_.store_row(row_start(slot, tiling_.hidden) + column, filler, 0,
                            lesser(kFillElements, tiling_.hidden - column));
    }
  }

  const MoeExpertFfnTilingData& tiling_;
  GlobalTensor<uint8_t> tokens_;
  IdArray expert_ids_;
  FloatArray expert_out_;
  GlobalTensor<int32_t> counts_;
  GlobalTensor<int32_t> offsets_;
  GlobalTensor<int32_t> row_slots_;
  GlobalTensor<uint8_t> sorted_x_;
  TQue<TPosition::VECIN, 1> counts_in_;
  TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> copy_;
  TBuf<TPosition::VECCALC> totals_;
  TBuf<TPosition::VECCALC> cursors_;
  TBuf<TPosition::VECCALC> slot_numbers_;
  TBuf<TPosition::VECCALC> fillers_;  // zeros, then NaNs
};

}  // namespace moe_ascend
