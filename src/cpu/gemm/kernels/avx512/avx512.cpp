#include "cpu/gemm/kernels/avx512/avx512.h"

#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Avx512 : Avx512Operations {};

}  // namespace

constinit const KernelSet kAvx512Kernels = full_kernel_set<Avx512>();

}  // namespace moemesh::cpu
