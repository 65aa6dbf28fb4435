#include "cpu/gemm/kernels/avx512/avx512.h"
#include "cpu/gemm/kernels/sequence/table.h"

namespace moemesh::cpu {
namespace {

struct Avx512Vnni : Avx512Operations {
  static constexpr int kSums = 16;
  static constexpr int kTileVectors = 4;
  static constexpr bool kDotsShorts = true;

  MOEMESH_INLINE static Words dot_shorts(Words sums, Words left, Words right) {
    return settled(
        as<Words>(_mm512_dpwssd_epi32(as<__m512i>(sums), as<__m512i>(left), as<__m512i>(right))));
  }
};

}  // namespace

constinit const SequenceKernels kAvx512VnniSequence = tile_kernels<Avx512Vnni>();

}  // namespace moemesh::cpu
