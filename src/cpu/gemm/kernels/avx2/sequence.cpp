#include "cpu/gemm/kernels/avx2/avx2.h"
#include "cpu/gemm/kernels/sequence/table.h"

namespace moemesh::cpu {
namespace {

struct Avx2 : Avx2Operations {
  static constexpr int kSums = 8;
  static constexpr int kTileVectors = 2;
  static constexpr bool kDotsShorts = true;

  MOEMESH_INLINE static Words dot_shorts(Words sums, Words left, Words right) {
    return settled(sums + add_pairs(left, right));
  }
};

}  // namespace

constinit const SequenceKernels kAvx2Sequence = all_sequence_kernels<Avx2>();

}  // namespace moemesh::cpu
