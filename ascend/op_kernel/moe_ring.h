// Rings of slots in GM, by which a Cube core and its two vector cores pass matrices.
#pragma once

#include "moe_common.h"

namespace moe_ascend {

// No path leads between UB and the Cube's buffers, so one side writes to a few slots in GM, which
// stay in L2, and the other reads them from there. All three cores visit the same slots in the same
// order, and a vector core with no share in a slot must still take its turn.
template <int32_t slots, pipe_t writing_pipe, uint16_t first_flag>
class Ring {
 public:
  __aicore__ inline Ring(GM_ADDR rings, int32_t slot_bytes)
      : slot_bytes_(slot_bytes), slots_(rings + row_start(group_index() * slots, slot_bytes)) {}

  // The writer's side.
  template <typename T>
  __aicore__ inline GlobalTensor<T> acquire() {
    if (turn_ >= slots) {
      CrossCoreWaitFlag(kSlotFree);
    }
    return global_tensor<T>(current());
  }

  __aicore__ inline void publish() {
    CrossCoreSetFlag<kWithinGroup, writing_pipe>(kSlotFull);
    ++turn_;
  }

  // A flag left set would release a wait of the next kernel.
  __aicore__ inline void drain() const {
    for (int32_t i = 0; i < lesser(turn_, slots); ++i) {
      CrossCoreWaitFlag(kSlotFree);
    }
  }

  // The reader's side.
  template <typename T>
  __aicore__ inline GlobalTensor<T> take() {
    CrossCoreWaitFlag(kSlotFull);
    return global_tensor<T>(current());
  }

  __aicore__ inline void release() {
    CrossCoreSetFlag<kWithinGroup, PIPE_MTE2>(kSlotFree);
    ++turn_;
  }

  // While the Cube core is idle, each vector core has a slot to itself.
  __aicore__ inline GlobalTensor<float> own_slot() const {
    return global_tensor<float>(slots_ + row_start(core_index() % 2, slot_bytes_));
  }

 private:
  static constexpr uint8_t kWithinGroup = 2;
  static constexpr uint16_t kSlotFull = first_flag;
  static constexpr uint16_t kSlotFree = first_flag + 1;

  __aicore__ inline GM_ADDR current() const {
    return slots_ + row_start(turn_ % slots, slot_bytes_);
  }

  int32_t slot_bytes_;
  GM_ADDR slots_;
  int32_t turn_ = 0;
};

// The flags are clear of those that the vendor's Matmul (two for each object, from 0) and SyncAll
// (from 11) take.
using TileRing = Ring<kRingSlots, PIPE_FIX, 8>;     // sums, from the Cube
using PanelRing = Ring<kPanelSlots, PIPE_MTE3, 6>;  // expanded weights, to the Cube

}  // namespace moe_ascend
