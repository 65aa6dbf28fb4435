// The first phase of MoeExpertFfn: a stable counting sort of the slots by expert, shared among the
// vector cores. It leaves each expert's tokens as adjacent rows, ready to be a matmul's operand.
#pragma once

#include "moe_ffn_blocks.h"

namespace moe_ascend {

template <typename T, typename Out>
class TokenGrouper {
 public:
  __aicore__ inline TokenGrouper(const FfnArguments& arguments,
                                 const MoeExpertFfnTilingData& tiling, TPipe& pipe)
      : tiling_(tiling),
        x_(global_tensor<T>(arguments.x)),
        expert_ids_(global_tensor<int32_t>(arguments.expert_ids)),
        expert_out_(global_tensor<Out>(arguments.expert_out)),
        counts_(global_tensor<int32_t>(arguments.workspace + tiling.counts_at)),
        offsets_(global_tensor<int32_t>(arguments.workspace + tiling.offsets_at)),
        row_slots_(global_tensor<int32_t>(arguments.workspace + tiling.row_slots_at)),
        sorted_x_(global_tensor<T>(arguments.workspace + tiling.sorted_x_at)) {
    pipe.InitBuffer(totals_, tiling.count_pitch * kSizeOf<int32_t>);
    pipe.InitBuffer(cursors_, tiling.count_pitch * kSizeOf<int32_t>);
    pipe.InitBuffer(slot_numbers_, kGroupSlots * kBlockBytes);
    pipe.InitBuffer(zeros_, kGroupCopyElements * kSizeOf<float>);
    pipe.InitBuffer(counts_in_, kDoubleBuffer, kGroupCountElements * kSizeOf<int32_t>);
    pipe.InitBuffer(copy_, kDoubleBuffer, kGroupCopyElements * kSizeOf<T>);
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
    Duplicate(zeros_.Get<int32_t>(), 0, kGroupCopyElements);
    MOE_FENCE(V_MTE3);
    for (int32_t slot = own.begin; slot < own.end; slot += kGroupSlots) {
      place({slot, lesser(slot + kGroupSlots, own.end)});
    }
  }

 private:
  // A kernel cannot raise an error, so every id outside the experts skips its slot as -1 does.
  __aicore__ inline bool is_expert(int32_t id) const { return id >= 0 && id < tiling_.experts; }

  __aicore__ inline void count(const Span& slots) {
    const LocalTensor<int32_t> counts = totals_.Get<int32_t>();
    Duplicate(counts, 0, tiling_.count_pitch);
    MOE_FENCE(V_S);
    for (int32_t slot = slots.begin; slot < slots.end; ++slot) {
      const int32_t id = expert_ids_.GetValue(slot);
      if (is_expert(id)) counts.SetValue(id, counts.GetValue(id) + 1);
    }
    MOE_FENCE(S_MTE3);
    store(counts_[row_start(core_index(), tiling_.count_pitch)], counts, tiling_.count_pitch);
  }

  // totals_ = the slots of each expert; cursors_ = those of them that earlier cores hold.
  __aicore__ inline void add_up_counts() {
    const int32_t pitch = tiling_.count_pitch;
    const int32_t cores_per_load = kGroupCountElements / pitch;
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
      const int32_t id = expert_ids_.GetValue(slot);
      if (!is_expert(id)) {
        clear_output(slot);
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
    for (int32_t column = 0; column < tiling_.hidden; column += kGroupCopyElements) {
      const int32_t count = lesser(kGroupCopyElements, tiling_.hidden - column);
      LocalTensor<T> values = copy_.AllocTensor<T>();
      load(values, x_[row_start(token, tiling_.hidden) + column], count);
      copy_.EnQue(values);
      values = copy_.DeQue<T>();
      store(sorted_x_[row_start(row, tiling_.hidden) + column], values, count);
      copy_.FreeTensor(values);
    }
  }

  __aicore__ inline void clear_output(int32_t slot) {
    for (int32_t column = 0; column < tiling_.hidden; column += kGroupCopyElements) {
      store(expert_out_[row_start(slot, tiling_.hidden) + column], zeros_.Get<Out>(),
            lesser(kGroupCopyElements, tiling_.hidden - column));
    }
  }

  const MoeExpertFfnTilingData& tiling_;
  GlobalTensor<T> x_;
  GlobalTensor<int32_t> expert_ids_;
  GlobalTensor<Out> expert_out_;
  GlobalTensor<int32_t> counts_;
  GlobalTensor<int32_t> offsets_;
  GlobalTensor<int32_t> row_slots_;
  GlobalTensor<T> sorted_x_;
  TQue<TPosition::VECIN, 1> counts_in_;
  TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> copy_;
  TBuf<TPosition::VECCALC> totals_;
  TBuf<TPosition::VECCALC> cursors_;
  TBuf<TPosition::VECCALC> slot_numbers_;
  TBuf<TPosition::VECCALC> zeros_;
};

}  // namespace moe_ascend
