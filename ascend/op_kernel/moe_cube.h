// The Cube core's matmul, and the ring that carries its results to the vector cores.
#pragma once

#include "kernel_operator.h"
#include "lib/matmul_intf.h"
#include "moe_common.h"

namespace moe_ascend {

// Float results from 16-bit operands in GM. With may_transpose, B can be stored [N, K].
template <typename T, bool may_transpose>
using CubeMatmul = MatmulImpl<MatmulType<TPosition::GM, CubeFormat::ND, T>,
                              MatmulType<TPosition::GM, CubeFormat::ND, T, may_transpose>,
                              MatmulType<TPosition::GM, CubeFormat::ND, float>,
                              MatmulType<TPosition::GM, CubeFormat::ND, float>, CFG_MDL>;

// No path leads from L0C to UB, so each Cube core writes its tiles to a few slots in GM, which
// stay in L2, and its two vector cores read them from there. All three visit the same slots in the
// same order, and a vector core with no rows in a tile must still take and release it.
class TileRing {
 public:
  __aicore__ inline void init(GM_ADDR rings, int32_t slot_floats) {
    slot_floats_ = slot_floats;
    slots_ = global_tensor<float>(rings)[row_start(group_index() * kRingSlots, slot_floats)];
  }

  // The Cube core's side.
  __aicore__ inline GlobalTensor<float> acquire() {
    if (turn_ >= kRingSlots) {
      CrossCoreWaitFlag(kSlotFree);
    }
    return current();
  }

  __aicore__ inline void publish() {
    CrossCoreSetFlag<kWithinGroup, PIPE_FIX>(kSlotFull);
    ++turn_;
  }

  // A flag left set would release a wait of the next kernel.
  __aicore__ inline void drain() const {
    for (int32_t i = 0; i < lesser(turn_, kRingSlots); ++i) {
      CrossCoreWaitFlag(kSlotFree);
    }
  }

  // The vector cores' side.
  __aicore__ inline GlobalTensor<float> take() {
    CrossCoreWaitFlag(kSlotFull);
    return current();
  }

  __aicore__ inline void release() {
    CrossCoreSetFlag<kWithinGroup, PIPE_MTE2>(kSlotFree);
    ++turn_;
  }

 private:
  static constexpr uint8_t kWithinGroup = 2;
  // Clear of the ids that the vendor's Matmul (from 0) and SyncAll (from 11) take.
  static constexpr uint16_t kSlotFull = 8;
  static constexpr uint16_t kSlotFree = 9;

  __aicore__ inline GlobalTensor<float> current() const {
    return slots_[row_start(turn_ % kRingSlots, slot_floats_)];
  }

  GlobalTensor<float> slots_;
  int32_t slot_floats_ = 0;
  int32_t turn_ = 0;
};

}  // namespace moe_ascend
