#include "cpu/gemm/kernels/neon/neon.h"
#include "cpu/gemm/kernels/sequence/table.h"

namespace moemesh::cpu {
namespace {

struct Neon : NeonOperations {
  static constexpr int kSums = 16;
  static constexpr int kTileVectors = 4;
  static constexpr bool kDotsShorts = false;
};

}  // namespace

constinit const SequenceKernels kNeonSequence = all_sequence_kernels<Neon>();

}  // namespace moemesh::cpu
