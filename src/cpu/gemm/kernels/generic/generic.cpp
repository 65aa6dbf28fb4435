#include "cpu/gemm/kernels/generic/generic.h"

#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Generic : GenericOperations {};

}  // namespace

constinit const KernelSet kGenericKernels = full_kernel_set<Generic>();

}  // namespace moemesh::cpu
