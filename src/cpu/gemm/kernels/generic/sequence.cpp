#include "cpu/gemm/kernels/generic/generic.h"
#include "cpu/gemm/kernels/sequence/table.h"

namespace moemesh::cpu {
namespace {

struct Generic : GenericOperations {
  static constexpr int kSums = 8;
  static constexpr int kTileVectors = 2;
  static constexpr bool kDotsShorts = false;
};

}  // namespace

constinit const SequenceKernels kGenericSequence = all_sequence_kernels<Generic>();

}  // namespace moemesh::cpu
