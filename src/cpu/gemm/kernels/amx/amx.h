#pragma once

#include "cpu/gemm/kernels/avx512/avx512_vnni.h"

// AMX has eight registers of up to 16 rows by 64 bytes. Here 0 to 3 hold sums, 4 and 5 the left
// operands, and 6 and 7 the right ones, which have a 32-bit word of depth for each column in a row.
namespace moemesh::cpu {

inline constexpr int kAmxRows = 16;
inline constexpr int kAmxRowBytes = 64;

struct alignas(64) AmxSums {
  std::byte rows[kAmxRows][kAmxRowBytes];
};

/// GCC's intrinsics do not tell the compiler which memory they read, so it would drop or delay the
/// stores before them.
MOEMESH_INLINE void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

/// For products that take `DepthBytes` of depth at a step. `S` keeps it within one file.
template <class S, int DepthBytes>
struct AmxShapes {
  static void begin(std::byte* saved) {
    struct alignas(64) Configuration {
      uint8_t palette;
      uint8_t reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static_assert(sizeof(Configuration) == kMatrixStateBytes);
    static constexpr Configuration kShapes = {
        1,
        {},
        {64, 64, 64, 64, DepthBytes, DepthBytes, 64, 64},
        {16, 16, 16, 16, 16, 16, DepthBytes / 4, DepthBytes / 4}};
    _tile_storeconfig(saved);
    publish(&kShapes);
    _tile_loadconfig(&kShapes);
  }

  /// An unused unit saves as zeros, and loading those releases it again.
  static void end(const std::byte* saved) {
    publish(saved);
    _tile_loadconfig(saved);
  }

  static constexpr MatrixUnit kUnit = {begin, end};
};

}  // namespace moemesh::cpu
