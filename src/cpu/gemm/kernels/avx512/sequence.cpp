#include "cpu/gemm/kernels/avx512/avx512.h"
#include "cpu/gemm/kernels/sequence/table.h"

namespace moemesh::cpu {
namespace {

struct Avx512 : Avx512Operations {
  static constexpr int kSums = 16;
  static constexpr int kTileVectors = 4;
  static constexpr bool kDotsShorts = true;

  MOEMESH_INLINE static Words dot_shorts(Words sums, Words left, Words right) {
    return settled(sums + add_pairs(left, right));
  }
};

}  // namespace

constinit const SequenceKernels kAvx512Sequence = all_sequence_kernels<Avx512>();

}  // namespace moemesh::cpu
