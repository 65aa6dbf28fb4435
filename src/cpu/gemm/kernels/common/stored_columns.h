#pragma once

#include "cpu/gemm/kernels/common/repack.h"

// Shows blocks, as they are stored, to the decoders of panels. They are transposed in registers.
namespace moemesh::cpu {

/// Stands for the set S, with blocks that have this many bytes before and after their words.
template <class S, int RowBytes, int HeadBytes, int TailBytes>
struct OnStoredRows : S {};

/// With constant offsets, the compiler shares one transposition among four words.
template <class S, int RowBytes, int HeadBytes, int TailBytes>
struct Columns<OnStoredRows<S, RowBytes, HeadBytes, TailBytes>> {
  using Words = typename S::Words;
  const std::byte* block;
  int64_t stride;

  [[nodiscard]] MOEMESH_INLINE Words word_of_four(int64_t first, int64_t index) const {
    Words columns[4];
    read_four_columns<S>(block + first, stride, columns);
    return columns[index];
  }
  [[nodiscard]] MOEMESH_INLINE Words word(int64_t offset) const {
    constexpr int64_t kLastFour = RowBytes - TailBytes - 16;
    const int64_t aligned = HeadBytes + (offset - HeadBytes) / 16 * 16;
    const int64_t first = aligned < kLastFour ? aligned : kLastFour;
    return word_of_four(first, (offset - first) / 4);
  }
  [[nodiscard]] MOEMESH_INLINE Words joined(int64_t offset, int half) const {
    using Shorts = typename S::Shorts;
    const Words first = half == 0 ? word(offset) : word(offset) >> 16;
    const Words second = half == 0 ? word(offset + 16) << 16 : word(offset + 16);
    return as<Words>(
        shuffle<PickEvenOfFirst<2 * S::kLanes>>(as<Shorts>(first), as<Shorts>(second)));
  }
  [[nodiscard]] MOEMESH_INLINE typename S::Floats float16(int64_t offset) const {
    const Words field = offset == 0 ? word_of_four(0, 0) : word_of_four(offset - 14, 3) >> 16;
    return S::from_float16(low_halves<S>(field));
  }
  [[nodiscard]] MOEMESH_INLINE Words byte(int64_t offset) const {
    return word_of_four(offset, 0) & 0xffU;
  }
};

template <class Decoder, class Set>
struct DecoderFor;
template <template <class> class Decoder, class S, class Set>
struct DecoderFor<Decoder<S>, Set> {
  using Type = Decoder<Set>;
};
template <template <class, bool> class Decoder, class S, bool Joined, class Set>
struct DecoderFor<Decoder<S, Joined>, Set> {
  using Type = Decoder<Set, Joined>;
};

template <class S, class Decoder>
using StoredSetFor = OnStoredRows<S, Decoder::kRowBytes, Decoder::kHeadBytes, Decoder::kTailBytes>;

}  // namespace moemesh::cpu
