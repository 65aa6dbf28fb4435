#include "cpu/kernels/avx512/avx512.h"

#include "cpu/kernels/common/table.h"
#include "cpu/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Avx512 : Avx512Operations {};

}  // namespace

constinit const KernelSet kAvx512Kernels = full_kernel_set<Avx512>();

}  // namespace moemesh::cpu
