#pragma once

#include "cpu/gemm/kernels/neon/neon.h"

namespace moemesh::cpu {

// Integer sums start from the bits of 1.5 * 2^23 and stay within 2^22 of them. They then read as
// that float plus the sum, and one subtraction replaces a conversion that takes two slots.
constexpr float kOrigin = 0x1.8p23F;
constexpr Vector<float, 4> kLanesOfOrigin = {kOrigin, kOrigin, kOrigin, kOrigin};

/// The dot-product extension, and what the widened tiles of both byte extensions share.
struct NeonDotOperations : NeonOperations {
  static constexpr int kDirectInt8Tokens = 4;

  /// Tiles repeat one quad in all lanes of `values`. Naming a single lane lets a scalar load serve,
  /// which, unlike a load that fills the lanes, takes no slot from the multiply units.
  MOEMESH_INLINE static Words dot_quads(Words sums, Words codes, Words values) {
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(codes), "w"(as<Floats>(values)[0]));
    return sums;
  }

  /// Codes less their zero point, whose products need no bias.
  template <int Zero>
  MOEMESH_INLINE static Words centred(Words codes) {
    return as<Words>(as<Bytes>(codes) - uint8_t{Zero});
  }

  /// Loaded anew for each sum: the load units are idle, and a copy of a register is not free.
  MOEMESH_INLINE static int32x4_t origin() {
    const Floats* address = &kLanesOfOrigin;
    asm("" : "+r"(address));
    const Floats lanes = *static_cast<const volatile Floats*>(address);
    return as<int32x4_t>(lanes);
  }
  MOEMESH_INLINE static Floats from_origin(int32x4_t sums) { return as<Floats>(sums) - kOrigin; }
};

}  // namespace moemesh::cpu
