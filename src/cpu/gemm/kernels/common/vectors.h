#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "cpu/gemm/kernels/contract.h"

// The kernels are templates over a struct S that describes one instruction set; generic/generic.cpp
// shows what it holds. S lives in an unnamed namespace and every helper is forced inline, so no
// code built for one instruction set can be linked into the path of another.
#define MOEMESH_INLINE [[gnu::always_inline]] inline
#define MOEMESH_INLINE_LAMBDA __attribute__((always_inline))
// With a sanitizer's check at each access, the unrolled tiles take minutes to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define MOEMESH_UNROLL _Pragma("GCC unroll 1")
#else
#define MOEMESH_UNROLL _Pragma("GCC unroll 16")
#endif
#define MOEMESH_UNROLL_TWICE _Pragma("GCC unroll 2")
#define MOEMESH_NO_UNROLL _Pragma("GCC unroll 1")

namespace moemesh::cpu {

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::Type;

/// How an instruction set multiplies bytes.
enum class ByteDot : uint8_t {
  Int16Pairs,        // codes of up to 6 bits sum in int16 lanes; full bytes are signed
  UnsignedBySigned,  // sums in int32; all codes are unsigned
  SignedBySigned,    // sums in int32; full bytes are signed
};

template <int Lanes>
struct VectorTypes {
  static constexpr int kLanes = Lanes;
  // How many direct tiles of a format that is cheap to decode beat widening it once.
  static constexpr int kCheapDirectTiles = 1;
  static constexpr int kSignedTokens = 4;  // of a tile that moves signs; see kMovesSigns
  static constexpr int kTwoGroupTokens = kMostTileTokens;  // with a scale for each 16 values
  static constexpr int kRowwiseTokens = 3;
  static constexpr bool kReadsStoredCodes = false;  // with a StoredRowTile
  static constexpr int kLeastFloatTokens = 2;
  using Floats = Vector<float, Lanes>;
  using Ints = Vector<int32_t, Lanes>;
  using Words = Vector<uint32_t, Lanes>;
  using Halves = Vector<uint16_t, Lanes>;  // half as wide as the others
  using Shorts = Vector<uint16_t, 2 * Lanes>;
  using Bytes = Vector<uint8_t, 4 * Lanes>;
  /// Codebooks of up to this many entries go through permute_halves instead of memory.
  static constexpr int kMostPermutedEntries = 0;

  MOEMESH_INLINE static Words settled(Words sums) { return sums; }
};

template <class T>
MOEMESH_INLINE T load(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
MOEMESH_INLINE void store(void* address, const T& value) {
  __builtin_memcpy(address, &value, sizeof value);
}

/// The same bits as another type.
template <class To, class From>
MOEMESH_INLINE To as(const From& value) {
  return __builtin_bit_cast(To, value);
}

template <class V, class T>
MOEMESH_INLINE V splat(T value) {
  return value - V{};
}

template <class S>
MOEMESH_INLINE typename S::Floats to_floats(typename S::Words signed_values) {
  return __builtin_convertvector(as<typename S::Ints>(signed_values), typename S::Floats);
}

/// Byte `index` of each lane, without or with its sign.
template <class S>
MOEMESH_INLINE typename S::Words unsigned_byte(typename S::Words lanes, int index) {
  return (lanes >> (8 * index)) & 0xffU;
}
template <class S>
MOEMESH_INLINE typename S::Words signed_byte(typename S::Words lanes, int index) {
  return as<typename S::Words>(as<typename S::Ints>(lanes << (24 - 8 * index)) >> 24);
}

template <class S>
MOEMESH_INLINE typename S::Halves low_halves(typename S::Words lanes) {
  return __builtin_convertvector(lanes, typename S::Halves);
}

/// Rounds to nearest even. The result is in the low half of each lane.
template <class S>
MOEMESH_INLINE typename S::Words round_to_bfloat16(typename S::Floats values) {
  const auto bits = as<typename S::Words>(values);
  const auto is_nan = as<typename S::Ints>(bits & 0x7fffffffU) > 0x7f800000;
  return (is_nan ? bits | 0x400000U : bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
}

/// Lane i of the result is lane Pick::at(i) of `first` and `second` laid end to end.
template <class Pick, class V, int... Lane>
MOEMESH_INLINE auto shuffle(V first, V second, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(first, second, Pick::at(Lane)...);
}
template <class Pick, class V>
MOEMESH_INLINE V shuffle(V first, V second) {
  return shuffle<Pick>(first, second,
                       std::make_integer_sequence<int, sizeof(V) / sizeof(first[0])>{});
}

/// What is prefetched at once. Of much longer bursts, a busy core drops some lines.
inline constexpr int kBurstBytes = 64 * kStreams;

/// Spreads a share of prefetching evenly over `steps` calls of step().
template <class S>
class Prefetcher {
 public:
  MOEMESH_INLINE Prefetcher(PrefetchShare share, int64_t steps) : home_(share.cursor) {
    if (share.bytes == 0 || steps == 0) return;
    cursor_ = *home_;
    const auto step_bytes =
        static_cast<uint32_t>(share.bytes - 1) / static_cast<uint32_t>(steps) + 1;
    // A burst is a line of each stream, or as many neighbouring lines of a single one.
    const bool is_single = cursor_.stream_stride == 0;
    bursts_ = (step_bytes - 1) / 64 / (is_single ? kStreams : 1) + 1;
    advance_ = (step_bytes - 1) / bursts_ + 1;
    spacing_ = is_single ? (advance_ - 1) / kStreams + 1 : cursor_.stream_stride;
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  MOEMESH_INLINE ~Prefetcher() {
    if (bursts_ != 0) *home_ = cursor_;
  }

  MOEMESH_INLINE void step() {
    for (uint32_t burst = bursts_; burst != 0; --burst) {
      MOEMESH_UNROLL
      for (int line = 0; line < kStreams; ++line) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(cursor_.next + line * spacing_), 0, 2);
      }
      cursor_.next += advance_;
      if (__builtin_expect(cursor_.next >= cursor_.run_end, 0)) {
        cursor_.run_end += cursor_.run_stride;
        cursor_.next = cursor_.run_end - cursor_.run_bytes;
      }
    }
  }

 private:
  PrefetchCursor* home_;
  PrefetchCursor cursor_;
  uint32_t bursts_ = 0;
  uintptr_t advance_ = 0;
  uintptr_t spacing_ = 0;
};

}  // namespace moemesh::cpu
