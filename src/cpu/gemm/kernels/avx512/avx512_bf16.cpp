#include "cpu/gemm/kernels/avx512/avx512.h"
#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Avx512Bf16 : Avx512Operations {
  MOEMESH_INLINE static Floats dot_bfloat16(Floats sums, Words weights, Words values) {
#if defined(__clang__) && defined(__AVX512BF16__)
    // Clang 16 crashes on the intrinsic when an operand is a broadcast.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
    return sums;
#else
    return _mm512_dpbf16_ps(sums, as<__m512bh>(weights), as<__m512bh>(values));
#endif
  }

  /// Reads 2 * kLanes codes.
  MOEMESH_INLINE static Words fp8_to_bfloat16(const std::byte* source) {
    const auto codes = as<Shorts>(_mm512_cvtepi8_epi16(load<__m256i>(source)));
    // A normal value only moves its fields and changes its bias.
    const Shorts fields = (codes << 4) & 0x87f0;
    // Adding 1 wraps NaN round to just before the subnormals, so one small table mends them all.
    const Shorts place = codes + 1;
    const Shorts mends = {0x7fc0 - 0x7f0, 0,
                          0x3b00 - 0x10,  0x3b80 - 0x20,
                          0x3bc0 - 0x30,  0x3c00 - 0x40,
                          0x3c20 - 0x50,  0x3c40 - 0x60,
                          0x3c60 - 0x70,  0x3c00,
                          0x3c00,         0x3c00,
                          0x3c00,         0x3c00,
                          0x3c00,         0x3c00};
    const __m512i rebias = _mm512_mask_permutexvar_epi16(
        _mm512_set1_epi16(0x3c00),
        _mm512_testn_epi16_mask(as<__m512i>(place), _mm512_set1_epi16(0x70)), as<__m512i>(place),
        as<__m512i>(mends));
    return as<Words>(fields + as<Shorts>(rebias));
  }
};

}  // namespace

constinit const KernelSet kAvx512Bf16Kernels = bfloat16_kernel_set<Avx512Bf16>();

}  // namespace moemesh::cpu
