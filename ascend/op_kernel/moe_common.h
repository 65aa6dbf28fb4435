// Small pieces shared by the kernels. A "tile" is a row-major matrix in UB whose rows start
// on 32-byte boundaries, `pitch` elements apart.
#pragma once

#include "kernel_operator.h"
#include "moe_tiling_data.h"

// Makes the second pipe of `event` wait for everything issued so far to the first.
#define MOE_FENCE(event)                                                    \
  do {                                                                      \
    const int32_t fence_id = GetTPipePtr()->FetchEventID(HardEvent::event); \
    SetFlag<HardEvent::event>(fence_id);                                    \
    WaitFlag<HardEvent::event>(fence_id);                                   \
  } while (false)

namespace moe_ascend {

using namespace AscendC;

constexpr int32_t kBlockBytes = 32;
constexpr int32_t kBlockFloats = 8;
constexpr int32_t kRepeatFloats = 64;
constexpr int32_t kFractal = 16;
constexpr uint8_t kDoubleBuffer = 2;
constexpr int32_t kNanBits = -1;  // in every floating-point type

template <typename T>
constexpr int32_t kSizeOf = static_cast<int32_t>(sizeof(T));

__aicore__ inline int32_t lesser(int32_t a, int32_t b) { return a < b ? a : b; }
__aicore__ inline int32_t ceil_div(int32_t a, int32_t b) { return (a + b - 1) / b; }
__aicore__ inline int32_t round_up(int32_t a, int32_t b) { return ceil_div(a, b) * b; }

// Offsets in GM can pass 2^31 elements.
__aicore__ inline int64_t row_start(int32_t row, int32_t pitch) {
  return static_cast<int64_t>(row) * pitch;
}

// Overflow then gives IEEE's infinities, where it would saturate. The function is internal, but
// the public SetSaturationFlag, which sets the same bit, is missing before CANN 9.1.0-beta.3.
__aicore__ inline void keep_infinities() { AscendCUtils::SetOverflow(1); }

__aicore__ inline int32_t core_index() { return static_cast<int32_t>(GetBlockIdx()); }
__aicore__ inline int32_t block_count() { return static_cast<int32_t>(GetBlockNum()); }

// In a kernel with two vector cores to each Cube core: the number that all three share.
__aicore__ inline int32_t group_index() {
  if ASCEND_IS_AIV {
    return core_index() / 2;
  }
  return core_index();
}

struct Span {
  int32_t begin;
  int32_t end;
};

// This vector core's half of the rows that its Cube core has produced. It may be empty.
__aicore__ inline Span own_half(int32_t rows) {
  const int32_t middle = ceil_div(rows, 2);
  return GetSubBlockIdx() == 0 ? Span{0, middle} : Span{middle, rows};
}

template <typename T>
__aicore__ inline GlobalTensor<T> global_tensor(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

struct Rows {
  int32_t count;
  int32_t columns;
  int32_t pitch;
};

template <typename T>
__aicore__ inline uint32_t gap_in_blocks(const Rows& rows) {
  return rows.pitch * kSizeOf<T> / kBlockBytes - ceil_div(rows.columns * kSizeOf<T>, kBlockBytes);
}

template <typename T>
__aicore__ inline void load_rows(const LocalTensor<T>& tile, const Rows& rows,
                                 const GlobalTensor<T>& source, int32_t source_pitch) {
  const DataCopyExtParams params(static_cast<uint16_t>(rows.count), rows.columns * kSizeOf<T>,
                                 (source_pitch - rows.columns) * kSizeOf<T>, gap_in_blocks<T>(rows),
                                 0);
  DataCopyPad(tile, source, params, DataCopyPadExtParams<T>());
}

template <typename T>
__aicore__ inline void store_rows(const GlobalTensor<T>& target, int32_t target_pitch,
                                  const LocalTensor<T>& tile, const Rows& rows) {
  const DataCopyExtParams params(static_cast<uint16_t>(rows.count), rows.columns * kSizeOf<T>,
                                 gap_in_blocks<T>(rows), (target_pitch - rows.columns) * kSizeOf<T>,
                                 0);
  DataCopyPad(target, tile, params);
}

template <typename T>
__aicore__ inline void load(const LocalTensor<T>& target, const GlobalTensor<T>& source,
                            int32_t count) {
  DataCopyPad(target, source, DataCopyExtParams(1, count * kSizeOf<T>, 0, 0, 0),
              DataCopyPadExtParams<T>());
}

template <typename T>
__aicore__ inline void store(const GlobalTensor<T>& target, const LocalTensor<T>& source,
                             int32_t count) {
  DataCopyPad(target, source, DataCopyExtParams(1, count * kSizeOf<T>, 0, 0, 0));
}

// The row operations below take a tile in strips of 64 columns, one repeat for each row.
__aicore__ inline uint8_t repeat_stride(const Rows& rows) {
  return static_cast<uint8_t>(rows.pitch / kBlockFloats);
}

enum class Reduce : uint8_t { kMax, kSum };

// result[r] = the maximum or sum of row r. The tile's first strip is overwritten.
template <Reduce kind>
__aicore__ inline void reduce_rows(const LocalTensor<float>& result, const LocalTensor<float>& tile,
                                   const Rows& rows) {
  const uint8_t stride = repeat_stride(rows);
  const auto repeats = static_cast<uint8_t>(rows.count);
  const BinaryRepeatParams params(1, 1, 1, stride, stride, stride);
  for (int32_t column = kRepeatFloats; column < rows.columns; column += kRepeatFloats) {
    const uint64_t lanes = lesser(kRepeatFloats, rows.columns - column);
    if constexpr (kind == Reduce::kMax) {
      Max(tile, tile, tile[column], lanes, repeats, params);
    } else {
      Add(tile, tile, tile[column], lanes, repeats, params);
    }
    PipeBarrier<PIPE_V>();
  }
  const int32_t lanes = lesser(kRepeatFloats, rows.columns);
  if constexpr (kind == Reduce::kMax) {
    WholeReduceMax(result, tile, lanes, rows.count, 1, 1, stride, ReduceOrder::ORDER_ONLY_VALUE);
  } else {
    WholeReduceSum(result, tile, lanes, rows.count, 1, 1, stride);
  }
}

// Fills block r of `blocks` with values[r]: the form in which apply_rows takes its operand.
template <typename T>
__aicore__ inline void spread(const LocalTensor<T>& blocks, const LocalTensor<T>& values,
                              int32_t count) {
  Brcb(blocks, values, static_cast<uint8_t>(ceil_div(count, kBlockFloats)),
       BrcbRepeatParams(1, kBlockFloats));
}

enum class Apply : uint8_t { kAdd, kSubtract, kMultiply, kDivide };

template <Apply kind, typename T>
__aicore__ inline void apply_in_place(const LocalTensor<T>& target, const LocalTensor<T>& other,
                                      uint64_t lanes, int32_t count,
                                      const BinaryRepeatParams& params) {
  const auto repeats = static_cast<uint8_t>(count);
  if constexpr (kind == Apply::kAdd) {
    Add(target, target, other, lanes, repeats, params);
  } else if constexpr (kind == Apply::kSubtract) {
    Sub(target, target, other, lanes, repeats, params);
  } else if constexpr (kind == Apply::kMultiply) {
    Mul(target, target, other, lanes, repeats, params);
  } else {
    Div(target, target, other, lanes, repeats, params);
  }
}

// With a block stride of 0, row r meets block r of `operand`; with 1, column c meets its value c.
template <Apply kind>
__aicore__ inline void apply_strips(const LocalTensor<float>& tile, const Rows& rows,
                                    const LocalTensor<float>& operand, uint8_t block_stride) {
  const uint8_t stride = repeat_stride(rows);
  const BinaryRepeatParams params(1, 1, block_stride, stride, stride, block_stride == 0 ? 1 : 0);
  for (int32_t column = 0; column < rows.columns; column += kRepeatFloats) {
    apply_in_place<kind>(tile[column], operand[column * block_stride],
                         lesser(kRepeatFloats, rows.columns - column), rows.count, params);
  }
}

template <Apply kind>
__aicore__ inline void apply_rows(const LocalTensor<float>& tile, const Rows& rows,
                                  const LocalTensor<float>& blocks) {
  apply_strips<kind>(tile, rows, blocks, 0);
}

template <Apply kind>
__aicore__ inline void apply_columns(const LocalTensor<float>& tile, const Rows& rows,
                                     const LocalTensor<float>& values) {
  apply_strips<kind>(tile, rows, values, 1);
}

// GatherMask's patterns.
constexpr uint8_t kEvenElements = 1;
constexpr uint8_t kOddElements = 2;

// result = 1 + exp(-slope * values), the denominator of sigmoid and SiLU. It overflows to infinity,
// which gives both their right limit.
__aicore__ inline void logistic_denominator(const LocalTensor<float>& result,
                                            const LocalTensor<float>& values, float slope,
                                            int32_t count) {
  Muls(result, values, -slope, count);
  PipeBarrier<PIPE_V>();
  Exp(result, result, count);
  PipeBarrier<PIPE_V>();
  Adds(result, result, 1.0f, count);
}

}  // namespace moe_ascend
