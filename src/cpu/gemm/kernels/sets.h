#pragma once

#include "cpu/gemm/kernels/contract.h"

// Each is defined in a file of its own, which alone is built with that instruction set's flags.
namespace moemesh::cpu {

extern const KernelSet kGenericKernels;
extern const KernelSet kAvx2Kernels;
extern const KernelSet kAvxVnniKernels;
extern const KernelSet kAvx512Kernels;
extern const KernelSet kAvx512VnniKernels;
extern const KernelSet kAvx512Bf16Kernels;
extern const KernelSet kAvx512GatherKernels;
extern const KernelSet kAmxKernels;
extern const KernelSet kNeonKernels;
extern const KernelSet kNeonDotKernels;
extern const KernelSet kNeonI8mmKernels;

}  // namespace moemesh::cpu
