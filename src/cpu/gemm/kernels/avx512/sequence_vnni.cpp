#include "cpu/gemm/kernels/avx512/avx512_vnni.h"
#include "cpu/gemm/kernels/sequence/table.h"

namespace moemesh::cpu {
namespace {

struct Avx512Vnni : Avx512VnniOperations {
  static constexpr int kSums = 16;
  static constexpr int kTileVectors = 4;
  static constexpr bool kDotsShorts = true;
};

}  // namespace

constinit const SequenceKernels kAvx512VnniSequence = tile_kernels<Avx512Vnni>();

}  // namespace moemesh::cpu
