// Ascend C's vector instructions.
#pragma once

#include "sim/memory.h"

namespace ascend_sim {

template <typename T>
uint32_t raw_bits(const T& scalar) {
  if constexpr (std::is_class_v<T>) {
    return scalar.bits;
  } else if constexpr (std::is_same_v<T, float>) {
    return moe_ascend::bits_of(scalar);
  } else {
    return static_cast<uint32_t>(scalar);
  }
}

}  // namespace ascend_sim

namespace AscendC {

enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT };
enum class CMPMODE : uint8_t { EQ };
enum class SELMODE : uint8_t { VSEL_TENSOR_SCALAR_MODE };
enum class ReduceOrder : uint8_t { ORDER_ONLY_VALUE };

struct UnaryRepeatParams {
  uint16_t dstBlkStride, srcBlkStride;
  uint8_t dstRepStride, srcRepStride;
  UnaryRepeatParams(uint16_t dst_block, uint16_t src_block, uint8_t dst_repeat, uint8_t src_repeat)
      : dstBlkStride(dst_block),
        srcBlkStride(src_block),
        dstRepStride(dst_repeat),
        srcRepStride(src_repeat) {}
};

struct BinaryRepeatParams {
  uint8_t block[3], repeat[3];  // strides of the target and the two sources
  BinaryRepeatParams(uint8_t dst_block, uint8_t a_block, uint8_t b_block, uint8_t dst_repeat,
                     uint8_t a_repeat, uint8_t b_repeat)
      : block{dst_block, a_block, b_block}, repeat{dst_repeat, a_repeat, b_repeat} {}
};

#define ASCEND_SIM_UNARY(Name, op)                                                         \
  template <typename T>                                                                    \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t count,           \
            ASCEND_SIM_SITE) {                                                             \
    ascend_sim::unary(ascend_sim::Op::op, {dst.at()}, {src.at()}, {true, count, 1}, site); \
  }

#define ASCEND_SIM_BINARY(Name, op)                                                          \
  template <typename T>                                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,     \
            int32_t count, ASCEND_SIM_SITE) {                                                \
    ascend_sim::binary(ascend_sim::Op::op, {dst.at()}, {a.at()}, {b.at()}, {true, count, 1}, \
                       site);                                                                \
  }                                                                                          \
  template <typename T>                                                                      \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b,     \
            uint64_t mask, uint8_t repeats, const BinaryRepeatParams& p, ASCEND_SIM_SITE) {  \
    ascend_sim::binary(ascend_sim::Op::op, {dst.at(), p.block[0], p.repeat[0]},              \
                       {a.at(), p.block[1], p.repeat[1]}, {b.at(), p.block[2], p.repeat[2]}, \
                       {false, static_cast<int64_t>(mask), repeats}, site);                  \
  }

#define ASCEND_SIM_WITH_SCALAR(Name, op)                                                          \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, int32_t count, \
            ASCEND_SIM_SITE) {                                                                    \
    ascend_sim::with_scalar(ascend_sim::Op::op, {dst.at()}, {src.at()},                           \
                            ascend_sim::raw_bits(scalar), {true, count, 1}, site);                \
  }                                                                                               \
  template <typename T>                                                                           \
  void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, uint64_t mask, \
            uint8_t repeats, const UnaryRepeatParams& p, ASCEND_SIM_SITE) {                       \
    ascend_sim::with_scalar(ascend_sim::Op::op, {dst.at(), p.dstBlkStride, p.dstRepStride},       \
                            {src.at(), p.srcBlkStride, p.srcRepStride},                           \
                            ascend_sim::raw_bits(scalar),                                         \
                            {false, static_cast<int64_t>(mask), repeats}, site);                  \
  }

ASCEND_SIM_UNARY(Exp, kExp)
ASCEND_SIM_UNARY(Sqrt, kSqrt)
ASCEND_SIM_UNARY(Abs, kAbs)
ASCEND_SIM_BINARY(Add, kAdd)
ASCEND_SIM_BINARY(Sub, kSub)
ASCEND_SIM_BINARY(Mul, kMul)
ASCEND_SIM_BINARY(Div, kDiv)
ASCEND_SIM_BINARY(Max, kMax)
ASCEND_SIM_BINARY(Min, kMin)
ASCEND_SIM_BINARY(And, kAnd)
ASCEND_SIM_BINARY(Or, kOr)
ASCEND_SIM_WITH_SCALAR(Adds, kAdd)
ASCEND_SIM_WITH_SCALAR(Muls, kMul)
ASCEND_SIM_WITH_SCALAR(Maxs, kMax)
ASCEND_SIM_WITH_SCALAR(Mins, kMin)
ASCEND_SIM_WITH_SCALAR(ShiftLeft, kShiftLeft)
ASCEND_SIM_WITH_SCALAR(ShiftRight, kShiftRight)

#undef ASCEND_SIM_UNARY
#undef ASCEND_SIM_BINARY
#undef ASCEND_SIM_WITH_SCALAR

template <typename T>
void Axpy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalar, int32_t count,
          ASCEND_SIM_SITE) {
  ascend_sim::axpy(dst.at(), src.at(), ascend_sim::raw_bits(scalar), count, site);
}

inline void MulAddDst(const LocalTensor<float>& dst, const LocalTensor<half>& a,
                      const LocalTensor<half>& b, uint64_t mask, uint8_t repeats,
                      const BinaryRepeatParams& p, ASCEND_SIM_SITE) {
  ascend_sim::multiply_add({dst.at(), p.block[0], p.repeat[0]}, {a.at(), p.block[1], p.repeat[1]},
                           {b.at(), p.block[2], p.repeat[2]},
                           {false, static_cast<int64_t>(mask), repeats}, site);
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, int32_t count, ASCEND_SIM_SITE) {
  ascend_sim::duplicate(dst.at(), ascend_sim::raw_bits(scalar), count, site);
}

inline void CreateVecIndex(const LocalTensor<int32_t>& dst, int32_t first, uint32_t count,
                           ASCEND_SIM_SITE) {
  ascend_sim::create_index(dst.at(), first, count, site);
}

template <typename To, typename From>
void Cast(const LocalTensor<To>& dst, const LocalTensor<From>& src, RoundMode mode, uint32_t count,
          ASCEND_SIM_SITE) {
  ascend_sim::cast(dst.at(), src.at(), mode == RoundMode::CAST_RINT, count, site);
}

inline void Cast(const LocalTensor<half>& dst, const LocalTensor<int4b_t>& src, RoundMode mode,
                 uint32_t count, ASCEND_SIM_SITE) {
  ascend_sim::cast_nibbles(dst.at(), src.at(), mode == RoundMode::CAST_RINT, count, site);
}

template <typename T>
void Compare(const LocalTensor<uint8_t>& bits, const LocalTensor<T>& a, const LocalTensor<T>& b,
             CMPMODE /*mode*/, uint32_t count, ASCEND_SIM_SITE) {
  ascend_sim::compare_equal(bits.at(), a.at(), b.at(), count, site);
}

template <typename T>
void Select(const LocalTensor<T>& dst, const LocalTensor<uint8_t>& bits, const LocalTensor<T>& a,
            T otherwise, SELMODE /*mode*/, uint32_t count, ASCEND_SIM_SITE) {
  ascend_sim::select(dst.at(), bits.at(), a.at(), ascend_sim::raw_bits(otherwise), count, site);
}

template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask,
                    int32_t repeats, int32_t dst_stride, int32_t block_stride,
                    int32_t repeat_stride, ASCEND_SIM_SITE) {
  ascend_sim::reduce_repeats(
      ascend_sim::Op::kAdd, dst.at(), dst_stride,
      {src.at(), static_cast<uint32_t>(block_stride), static_cast<uint32_t>(repeat_stride)},
      {false, mask, repeats}, site);
}

inline void BlockReduceSum(const LocalTensor<float>& dst, const LocalTensor<float>& src,
                           int32_t repeats, int32_t mask, int32_t dst_stride, int32_t block_stride,
                           int32_t repeat_stride, ASCEND_SIM_SITE) {
  ascend_sim::add_up_blocks(
      dst.at(), dst_stride,
      {src.at(), static_cast<uint32_t>(block_stride), static_cast<uint32_t>(repeat_stride)},
      {false, mask, repeats}, site);
}

// The order has no default here: the vendor's writes (value, index) pairs.
template <typename T>
void WholeReduceMax(const LocalTensor<T>& dst, const LocalTensor<T>& src, int32_t mask,
                    int32_t repeats, int32_t dst_stride, int32_t block_stride,
                    int32_t repeat_stride, ReduceOrder /*order*/, ASCEND_SIM_SITE) {
  ascend_sim::reduce_repeats(
      ascend_sim::Op::kMax, dst.at(), dst_stride,
      {src.at(), static_cast<uint32_t>(block_stride), static_cast<uint32_t>(repeat_stride)},
      {false, mask, repeats}, site);
}

struct BrcbRepeatParams {
  uint16_t dstBlkStride, dstRepStride;
  BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}
};

template <typename T>
void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t repeats,
          const BrcbRepeatParams& p, ASCEND_SIM_SITE) {
  ascend_sim::broadcast({dst.at(), p.dstBlkStride, p.dstRepStride}, src.at(), repeats, site);
}

struct GatherMaskParams {
  uint8_t src0BlockStride;
  uint16_t repeatTimes, src0RepeatStride;
  GatherMaskParams(uint8_t block_stride, uint16_t repeats, uint16_t repeat_stride,
                   uint8_t /*pattern_stride*/)
      : src0BlockStride(block_stride), repeatTimes(repeats), src0RepeatStride(repeat_stride) {}
};

template <typename T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t pattern,
                bool reduce_mode, uint32_t mask, const GatherMaskParams& p, uint64_t& kept,
                ASCEND_SIM_SITE) {
  const int64_t lanes = reduce_mode ? int64_t{mask} : int64_t{256 / sizeof(T)};
  kept = ascend_sim::gather_alternate(dst.at(), {src.at(), p.src0BlockStride, p.src0RepeatStride},
                                      pattern, {false, lanes, p.repeatTimes}, site);
}

template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
            const LocalTensor<uint32_t>& byte_offsets, uint32_t base_bytes, uint32_t count,
            ASCEND_SIM_SITE) {
  ascend_sim::gather(dst.at(), src.at(), byte_offsets.at(), base_bytes, count, site);
}

template <typename T>
void Sort32(const LocalTensor<T>& dst, const LocalTensor<T>& keys, const LocalTensor<uint32_t>& ids,
            int32_t repeats, ASCEND_SIM_SITE) {
  ascend_sim::sort32(dst.at(), keys.at(), ids.at(), repeats, site);
}

template <typename T>
struct MrgSortSrcList {
  ascend_sim::Local lists[4];
  MrgSortSrcList(const LocalTensor<T>& a, const LocalTensor<T>& b, const LocalTensor<T>& c,
                 const LocalTensor<T>& d)
      : lists{a.at(), b.at(), c.at(), d.at()} {}
};

struct MrgSort4Info {
  uint16_t elementLengths[4];
  uint16_t validBit;  // 0, and so a fault, for the forms that are not emulated
  MrgSort4Info(const uint16_t lengths[4], bool suspend, uint16_t valid, uint16_t repeats)
      : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
        validBit(suspend || repeats != 1 ? uint16_t{0} : valid) {}
};

template <typename T>
void MrgSort(const LocalTensor<T>& dst, const MrgSortSrcList<T>& src, const MrgSort4Info& info,
             ASCEND_SIM_SITE) {
  ascend_sim::merge_sorted(dst.at(), src.lists, info.elementLengths, info.validBit, site);
}

}  // namespace AscendC
