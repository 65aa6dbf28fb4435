#include "cpu/gemm/kernels/avx2/avx2.h"
#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct AvxVnni : Avx2Operations {
  static constexpr int kInt8Tokens = 6;
  static constexpr ByteDot kByteDot = ByteDot::UnsignedBySigned;

  MOEMESH_INLINE static Words dot_quads(Words sums, Words codes, Words values) {
    return as<Words>(
        _mm256_dpbusd_avx_epi32(as<__m256i>(sums), as<__m256i>(codes), as<__m256i>(values)));
  }
};

}  // namespace

constinit const KernelSet kAvxVnniKernels = int8_kernel_set<AvxVnni>();

}  // namespace moemesh::cpu
