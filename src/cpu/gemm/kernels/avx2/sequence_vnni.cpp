#include "cpu/gemm/kernels/avx2/avx2.h"
#include "cpu/gemm/kernels/sequence/table.h"

namespace moemesh::cpu {
namespace {

struct AvxVnni : Avx2Operations {
  static constexpr int kSums = 8;
  static constexpr int kTileVectors = 2;
  static constexpr bool kDotsShorts = true;

  MOEMESH_INLINE static Words dot_shorts(Words sums, Words left, Words right) {
    return settled(as<Words>(
        _mm256_dpwssd_avx_epi32(as<__m256i>(sums), as<__m256i>(left), as<__m256i>(right))));
  }
};

}  // namespace

constinit const SequenceKernels kAvxVnniSequence = tile_kernels<AvxVnni>();

}  // namespace moemesh::cpu
