#pragma once

#include <string_view>

#include "core/context.h"
#include "cpu/gemm/kernels/contract.h"

namespace moemesh::cpu {

/// What one of instruction_sets() offers.
const KernelSet& kernels_of_set(std::string_view name);

/// The best kernels among the supported sets that MOEMESH_ISA allows.
const KernelSet& active_kernels();

inline const FormatKernels& kernels_for(DType format) {
  return active_kernels().formats[static_cast<size_t>(format)];
}
inline const RowKernels& row_kernels() { return *active_kernels().rows; }

/// The kernel that multiplies activations of `x_dtype` by weights of `format`.
const GemmKernel& select_gemm(DType format, DType x_dtype, const Settings& settings);

}  // namespace moemesh::cpu
