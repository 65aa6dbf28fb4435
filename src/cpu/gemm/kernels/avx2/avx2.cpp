#include "cpu/gemm/kernels/avx2/avx2.h"

#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Avx2 : Avx2Operations {};

}  // namespace

constinit const KernelSet kAvx2Kernels = full_kernel_set<Avx2>();

}  // namespace moemesh::cpu
