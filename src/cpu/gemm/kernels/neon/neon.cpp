#include "cpu/gemm/kernels/neon/neon.h"

#include "cpu/gemm/kernels/common/table.h"
#include "cpu/gemm/kernels/sets.h"

namespace moemesh::cpu {
namespace {

struct Neon : NeonOperations {};

/// For the float tiles, whose right factor is the same in all lanes. A load that fills the lanes
/// takes a slot from the multiply units; a scalar load and a product by element do not.
struct NeonByElement : NeonOperations {
  MOEMESH_INLINE static Floats fma(Floats left, Floats right, Floats sum) {
    asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(left), "w"(right[0]));
    return sum;
  }
};

/// Four units with a latency of four would starve on chains that pass through a factor.
int64_t spin_fmla(int64_t rounds, uint32_t operand, std::byte* out) {
  using Floats = Neon::Floats;
  return spin_chains<Neon, Floats>(rounds, operand, out, 2, [](Floats sum, Floats factor) {
    return Neon::fma(factor, factor, sum);
  });
}

template <template <class> class Decoder>
constexpr TileSet kFloatTiles =
    tile_set<FloatTiles<NeonByElement, Decoder<NeonByElement>>, Neon::kFloatTokens>();

constexpr KernelSet neon_kernel_set() {
  KernelSet set = full_kernel_set<Neon>();
  const auto widen_once = [](FormatKernels& format) {
    if (format.exact.input.unit_bytes == 0) return;
    // Conversions share the multiply units too, so many tiles of tokens convert only once.
    format.exact.widen = format.to_float;
    format.exact.widened = kFloatTiles<Float32Decoder>;
    format.exact.spin = spin_fmla;
  };
  for (FormatKernels& format : set.formats) widen_once(format);
  for (FormatKernels& format : set.fast) widen_once(format);
  const auto exact = [&set](DType format) -> GemmKernel& {
    return set.formats[static_cast<int>(format)].exact;
  };
  exact(DType::Float32).widen = nullptr;
  exact(DType::Float32).direct = kFloatTiles<Float32Decoder>;
  exact(DType::Float16).direct = kFloatTiles<Float16Decoder>;
  exact(DType::BFloat16).direct = kFloatTiles<BFloat16Decoder>;
  exact(DType::FP8_E4M3).direct = kFloatTiles<Fp8Decoder>;
  return set;
}

}  // namespace

constinit const KernelSet kNeonKernels = neon_kernel_set();

}  // namespace moemesh::cpu
