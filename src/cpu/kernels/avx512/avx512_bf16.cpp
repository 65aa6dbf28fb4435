#include "cpu/kernels/avx512/avx512.h"
#include "cpu/kernels/common/table.h"
#include "cpu/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Avx512Bf16 : Avx512Operations {
  MOEMESH_INLINE static Floats dot_bfloat16(Floats sums, Words weights, Words values) {
    return _mm512_dpbf16_ps(sums, as<__m512bh>(weights), as<__m512bh>(values));
  }
};

}  // namespace

constinit const KernelSet kAvx512Bf16Kernels = bfloat16_kernel_set<Avx512Bf16>();

}  // namespace moemesh::cpu
