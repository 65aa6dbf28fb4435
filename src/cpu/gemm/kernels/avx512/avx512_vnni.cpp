#include "cpu/gemm/kernels/avx512/avx512_vnni.h"

#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Avx512Vnni : Avx512VnniOperations {};

}  // namespace

constinit const KernelSet kAvx512VnniKernels = int8_kernel_set<Avx512Vnni>();

}  // namespace moemesh::cpu
