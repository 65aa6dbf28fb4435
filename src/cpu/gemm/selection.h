#pragma once

#include <bitset>
#include <string_view>

#include "cpu/gemm/kernels/contract.h"
#include "cpu/gemm/kernels/sequence_contract.h"
#include "moemesh/storage.h"
#include "workers/kernels.h"

namespace moemesh::cpu {

/// What one of instruction_sets() offers.
struct Offers {
  const KernelSet* kernels = nullptr;
  const SequenceKernels* sequence = nullptr;
};
Offers kernels_of_set(std::string_view name);

/// The kernels of some sets together.
struct AllKernels {
  KernelSet products;
  SequenceKernels sequence{};

  /// A set may offer only tiles, which then go with the sets below it. Returns which formats it
  /// has offered anything for.
  std::bitset<kFormats.size()> take_over(Offers offers);
};

/// The best kernels among the supported sets that MOEMESH_ISA allows.
const KernelSet& active_kernels();

inline const FormatKernels& kernels_for(DType format, Layout layout = Layout::Packed) {
  const auto index = static_cast<size_t>(format_of(format).kernels);
  return layout == Layout::Fast ? active_kernels().fast[index] : active_kernels().formats[index];
}
const SequenceKernels& sequence_kernels();
inline const RowKernels& row_kernels() { return *active_kernels().rows; }

/// The kernel that multiplies activations of `x_dtype` by such weights.
const GemmKernel& select_gemm(const Storage& weights, DType x_dtype, Arithmetic arithmetic);
/// The same for their transpose. Unless that is a view of floats, it is decoded to float32, or to
/// bfloat16 for a gradient in that dtype, where the set multiplies those natively.
const GemmKernel& select_transposed_gemm(const Storage& weights, DType x_dtype,
                                         Arithmetic arithmetic);

}  // namespace moemesh::cpu
