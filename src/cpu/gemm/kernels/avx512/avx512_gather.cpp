#include "cpu/gemm/kernels/avx512/avx512_vnni.h"
#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Avx512Gather : Avx512VnniOperations {
  static constexpr int kMostPermutedEntries = 256;

  MOEMESH_INLINE static Words gather_words(const void* table, Words indices) {
    return as<Words>(_mm512_i32gather_epi32(as<__m512i>(indices), table, 4));
  }
};

}  // namespace

constinit const KernelSet kAvx512GatherKernels = codebook_kernel_set<Avx512Gather>();

}  // namespace moemesh::cpu
