// GPTQ's act-order scatters a group over a matrix's columns. The device holds them sorted by group,
// and this puts each row of the other operand in the same order, which is far less work.
#pragma once

#include "moe_arrays.h"
#include "moe_ffn_blocks.h"

namespace moe_ascend {

class RowReorderer {
 public:
  __aicore__ inline RowReorderer(const FfnStage& stage, TPipe& pipe)
      : stage_(stage),
        expert_ids_(stage.arguments().expert_ids, stage.tiling().id_words),
        row_slots_(stage.in_workspace<int32_t>(stage.tiling().row_slots_at)) {
    pipe.InitBuffer(row_in_, 1, (stage.inputs() + 2 * kGuard) * kSizeOf<half>);
    pipe.InitBuffer(order_in_, kDoubleBuffer, kPiece * kSizeOf<int32_t>);
    pipe.InitBuffer(piece_out_, kDoubleBuffer, kPiece * kSizeOf<half>);
  }

  // All vector cores share the rows of all projections.
  __aicore__ inline void run() {
    const int32_t projections = stage_.projections();
    const int32_t tasks = stage_.rows() * projections;
    for (int32_t task = core_index(); task < tasks; task += 2 * block_count()) {
      const FfnProjection projection = stage_.projection(task % projections);
      if (projection.tiling.has_order) reorder(projection, task / projections);
    }
  }

 private:
  static constexpr int32_t kPiece = 2048;
  static constexpr int32_t kGuard = kBlockBytes / kSizeOf<half>;

  // A place outside the row reads the NaN on either side of it.
  __aicore__ inline void reorder(const FfnProjection& projection, int32_t row) {
    const int32_t inputs = projection.inputs;
    LocalTensor<half> values = row_in_.AllocTensor<half>();
    load(values[kGuard], stage_.in_workspace<half>(stage_.inputs_at())[row_start(row, inputs)],
         inputs);
    row_in_.EnQue(values);  // redundant: unless a place lies outside the row
    values = row_in_.DeQue<half>();
    Duplicate(values.ReinterpretCast<int32_t>(), kNanBits, kBlockFloats);
    Duplicate(values[kGuard + inputs].ReinterpretCast<int32_t>(), kNanBits, kBlockFloats);

    const int64_t first = row_start(expert_ids_.value(row_slots_.GetValue(row)), inputs);
    for (int32_t done = 0; done < inputs; done += kPiece) {
      const int32_t count = lesser(kPiece, inputs - done);
      LocalTensor<int32_t> offsets =
          fetch_offsets(global_tensor<int32_t>(projection.arguments.order)[first + done], count);
      LocalTensor<half> piece = piece_out_.AllocTensor<half>();
      Gather(piece, values, offsets.ReinterpretCast<uint32_t>(), 0, count);
      order_in_.FreeTensor(offsets);
      piece_out_.EnQue(piece);
      piece = piece_out_.DeQue<half>();
      store(stage_.rows_for<half>(projection, row)[done], piece, count);
      piece_out_.FreeTensor(piece);
    }
    row_in_.FreeTensor(values);
  }

  // In bytes, from the start of the first guard.
  __aicore__ inline LocalTensor<int32_t> fetch_offsets(const GlobalTensor<int32_t>& order,
                                                       int32_t count) {
    LocalTensor<int32_t> offsets = order_in_.AllocTensor<int32_t>();
    load(offsets, order, count);
    order_in_.EnQue(offsets);
    offsets = order_in_.DeQue<int32_t>();
    Maxs(offsets, offsets, -1, count);
    PipeBarrier<PIPE_V>();
    Mins(offsets, offsets, stage_.inputs(), count);
    PipeBarrier<PIPE_V>();
    Adds(offsets, offsets, kGuard, count);
    PipeBarrier<PIPE_V>();
    Muls(offsets, offsets, kSizeOf<half>, count);
    PipeBarrier<PIPE_V>();
    return offsets;
  }

  const FfnStage& stage_;
  IdArray expert_ids_;
  GlobalTensor<int32_t> row_slots_;
  TQue<TPosition::VECIN, 1> row_in_;
  TQue<TPosition::VECIN, 1> order_in_;
  TQue<TPosition::VECOUT, 1> piece_out_;
};

}  // namespace moe_ascend
