// The Cube core's matmul, and the ring that carries its results to the vector cores.
#pragma once

#include "kernel_operator.h"
#include "lib/matmul_intf.h"
#include "moe_common.h"

namespace moe_ascend {

template <typename T>
struct SumOf {
  using Type = float;
};

template <>
struct SumOf<int8_t> {
  using Type = int32_t;
};

// An operand in GM whose rows, as they are stored, start `pitch` elements apart.
template <typename T>
struct Matrix {
  GlobalTensor<T> first;
  int32_t pitch;
};

struct ProductSize {
  int32_t rows;
  int32_t columns;
  int32_t depth;
};

// With may_transpose, B can be stored [N, K]; for int8 it then must be. Multipliers share L1 and
// L0, so one must finish before the next starts.
template <typename T, bool may_transpose>
class Multiplier {
 public:
  using Sum = typename SumOf<T>::Type;

  __aicore__ inline Multiplier(const TCubeTiling& tiling, TPipe& pipe) {
    matmul_.SetSubBlockIdx(0);
    matmul_.Init(&tiling, &pipe);
  }

  __aicore__ inline void multiply(const Matrix<Sum>& c, const Matrix<T>& a, const Matrix<T>& b,
                                  const ProductSize& size, bool transposed = may_transpose) {
    matmul_.SetOrgShape(size.rows, transposed ? size.columns : b.pitch, a.pitch,
                        transposed ? b.pitch : size.depth, c.pitch);
    matmul_.SetSingleShape(size.rows, size.columns, size.depth);
    matmul_.SetTensorA(a.first, false);
    matmul_.SetTensorB(b.first, transposed);
    matmul_.template IterateAll<false>(c.first, 0);
  }

  __aicore__ inline void finish() { matmul_.End(); }

 private:
  MatmulImpl<MatmulType<TPosition::GM, CubeFormat::ND, T>,
             MatmulType<TPosition::GM, CubeFormat::ND, T, may_transpose>,
             MatmulType<TPosition::GM, CubeFormat::ND, Sum>,
             MatmulType<TPosition::GM, CubeFormat::ND, Sum>, CFG_MDL>
      matmul_;
};

// No path leads from L0C to UB, so each Cube core writes its tiles to a few slots in GM, which
// stay in L2, and its two vector cores read them from there. All three visit the same slots in the
// same order, and a vector core with no rows in a tile must still take and release it.
class TileRing {
 public:
  __aicore__ inline TileRing(GM_ADDR rings, int32_t slot_values)
      : slot_bytes_(slot_values * kSizeOf<float>),
        slots_(rings + row_start(group_index() * kRingSlots, slot_bytes_)) {}

  // The Cube core's side.
  template <typename Sum>
  __aicore__ inline GlobalTensor<Sum> acquire() {
    if (turn_ >= kRingSlots) {
      CrossCoreWaitFlag(kSlotFree);
    }
    return global_tensor<Sum>(current());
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
    return global_tensor<float>(current());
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

  __aicore__ inline GM_ADDR current() const {
    return slots_ + row_start(turn_ % kRingSlots, slot_bytes_);
  }

  int32_t slot_bytes_;
  GM_ADDR slots_;
  int32_t turn_ = 0;
};

}  // namespace moe_ascend
