#include "cpu/gemm/kernels/sets.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {

/// The build defines the name of each set that it emulates as a macro for the emulated copy.
Offers emulated_kernels([[maybe_unused]] std::string_view name) {
#ifdef kAvxVnniKernels
  if (name == "avx_vnni") return {&kAvxVnniKernels, &kAvxVnniSequence};
#endif
#ifdef kAvx512Kernels
  if (name == "avx512_bw") return {&kAvx512Kernels, &kAvx512Sequence};
#endif
#ifdef kAvx512VnniKernels
  if (name == "avx512_vnni") return {&kAvx512VnniKernels, &kAvx512VnniSequence};
#endif
#ifdef kAvx512Bf16Kernels
  if (name == "avx512_bf16") return {&kAvx512Bf16Kernels};
#endif
#ifdef kAvx512GatherKernels
  if (name == "avx512_gather") return {&kAvx512GatherKernels};
#endif
  if (name == "amx") return {&kAmxKernels, &kAmxSequence};
  return {};
}

}  // namespace moemesh::cpu
