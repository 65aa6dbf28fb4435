// The portable operations, in the compiler's own vectors. They also define what every other
// instruction set provides.
#pragma once

#include "core/half.h"
#include "cpu/gemm/kernels/common/vectors.h"

namespace moemesh::cpu {

struct GenericOperations : VectorTypes<4> {
  // The most tokens in a tile, and the vectors of rows that fit the registers beside them.
  static constexpr int kFloatTokens = 4;
  static constexpr int kInt8Tokens = 2;
  static constexpr int kDirectInt8Tokens = 0;
  static constexpr int float_vectors(int tokens) { return tokens <= 2 ? 4 : 2; }
  static constexpr int int8_vectors(int, bool) { return 2; }
  static constexpr ByteDot kByteDot = ByteDot::Int16Pairs;

  MOEMESH_INLINE static Floats fma(Floats left, Floats right, Floats sum) {
    return left * right + sum;
  }

  /// These two read kLanes values and widen each.
  MOEMESH_INLINE static Words load_halves(const std::byte* source) {
    return __builtin_convertvector(load<Halves>(source), Words);
  }
  MOEMESH_INLINE static Words load_bytes(const std::byte* source) {
    return __builtin_convertvector(load<Vector<uint8_t, kLanes>>(source), Words);
  }
  /// Writes the low byte of each lane.
  MOEMESH_INLINE static void store_bytes(void* out, Words lanes) {
    store(out, __builtin_convertvector(lanes, Vector<uint8_t, kLanes>));
  }
  /// Fills each four lanes from the next of the addresses `stride` apart.
  MOEMESH_INLINE static Words load_quads(const std::byte* source, int64_t) {
    return load<Words>(source);
  }
  MOEMESH_INLINE static Words repeat_quad(Vector<uint32_t, 4> quad) { return quad; }

  MOEMESH_INLINE static Floats from_float16(Halves halves) {
    const Words bits = __builtin_convertvector(halves, Words);
    const Ints magnitude = as<Ints>(bits & 0x7fffU);
    const Ints normal =
        ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude > 0x7bff) & 0x7f800000);
    const Ints subnormal = as<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
    return as<Floats>(as<Words>(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000U) << 16);
  }
  MOEMESH_INLINE static Halves to_float16(Floats values) {
    return Halves{float_to_float16(values[0]), float_to_float16(values[1]),
                  float_to_float16(values[2]), float_to_float16(values[3])};
  }

  /// Within each 16 bytes, result[i] = table[indices[i]], for indices below 16.
  MOEMESH_INLINE static Words shuffle_bytes(Words table, Words indices) {
    uint8_t entries[16];
    uint8_t picked[16];
    store(entries, table);
    store(picked, indices);
    MOEMESH_NO_UNROLL
    for (uint8_t& index : picked) index = entries[index];
    return load<Words>(picked);
  }

  /// Adds the products of each two neighbouring bytes to an int16 lane, which may wrap.
  MOEMESH_INLINE static Words dot_pairs(Words sums, Words codes, Words values) {
    using Signed = Vector<int16_t, 2 * kLanes>;
    const auto even = [](Words bytes) {
      return as<Shorts>(as<Signed>(as<Shorts>(bytes) << 8) >> 8);
    };
    const auto odd = [](Words bytes) { return as<Shorts>(as<Signed>(bytes) >> 8); };
    return as<Words>(as<Shorts>(sums) + even(codes) * even(values) + odd(codes) * odd(values));
  }
  /// The sum of each lane's two int16 halves, each times that half of `factors`.
  MOEMESH_INLINE static Words add_pairs(Words pairs, Words factors = splat<Words>(0x10001U)) {
    const auto low = [](Words lanes) { return as<Ints>(lanes << 16) >> 16; };
    const auto high = [](Words lanes) { return as<Ints>(lanes) >> 16; };
    return as<Words>(low(pairs) * low(factors) + high(pairs) * high(factors));
  }
  /// As dot_pairs, whose codes are not negative, for any codes. No value is -128.
  MOEMESH_INLINE static Words dot_signed_pairs(Words sums, Words codes, Words values) {
    return dot_pairs(sums, codes, values);
  }
  // A set with another ByteDot has, in place of those three, dot_quads(sums, codes, values): it
  // adds the products of each four neighbouring bytes to an int32 lane.
};

}  // namespace moemesh::cpu
