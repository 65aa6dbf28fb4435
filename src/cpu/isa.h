#pragma once

#include <span>
#include <string_view>

#include "cpu/kernels/contract.h"

namespace moemesh::cpu {

struct InstructionSet {
  std::string_view name;
  const KernelSet* kernels;
  bool (*supported)();  ///< by both the CPU and the operating system
};

/// Every set in this build, from the oldest to the best.
std::span<const InstructionSet> instruction_sets();

/// The best kernels among the supported sets that MOEMESH_ISA allows.
const KernelSet& active_kernels();

inline const FormatKernels& kernels_for(DType format) {
  return active_kernels().formats[static_cast<size_t>(format)];
}
inline const RowKernels& row_kernels() { return *active_kernels().rows; }

/// The kernel that multiplies activations of `x_dtype` by weights of `format`.
const GemmKernel& select_gemm(DType format, DType x_dtype);

}  // namespace moemesh::cpu
