#include "cpu/gemm/selection.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/topology.h"
#include "cpu/gemm/isa.h"
#include "cpu/gemm/kernels/sets.h"
#include "moemesh/runtime.h"

namespace moemesh::cpu {
namespace {

struct NamedKernels {
  std::string_view name;
  Offers offers;
};

constexpr std::array kKernelSets = {
    NamedKernels{"generic", {&kGenericKernels, &kGenericSequence}},
#ifdef __x86_64__
    NamedKernels{"avx2", {&kAvx2Kernels, &kAvx2Sequence}},
    NamedKernels{"avx_vnni", {&kAvxVnniKernels, &kAvxVnniSequence}},
    NamedKernels{"avx512_bw", {&kAvx512Kernels, &kAvx512Sequence}},
    NamedKernels{"avx512_vnni", {&kAvx512VnniKernels, &kAvx512VnniSequence}},
    NamedKernels{"avx512_bf16", {&kAvx512Bf16Kernels}},
    NamedKernels{"avx512_gather", {&kAvx512GatherKernels}},
#elif defined(__aarch64__)
    NamedKernels{"neon_base", {&kNeonKernels, &kNeonSequence}},
    NamedKernels{"neon_dot", {&kNeonDotKernels}},
    NamedKernels{"neon_i8mm", {&kNeonI8mmKernels}},
#endif
};

/// Returns whether anything was offered.
bool take_over(const FormatKernels& offered, FormatKernels& chosen) {
  const auto has = [](const GemmKernel& kernel) { return kernel.input.prepare != nullptr; };
  if (has(offered.exact)) chosen = offered;
  if (has(offered.int8)) chosen.int8 = offered.int8;
  if (has(offered.bfloat16)) chosen.bfloat16 = offered.bfloat16;
  return has(offered.exact) || has(offered.int8) || has(offered.bfloat16);
}

struct Selection {
  KernelSet kernels;
  SequenceKernels sequence{};
  std::string_view best;
  std::array<std::string_view, kFormats.size()> serving;

  Selection() {
    for (const InstructionSet& set : allowed_sets()) {
      if (!set.supported()) continue;
      best = set.name;
      const KernelSet& offers = *kernels_of_set(set.name).kernels;
      take_over(kernels_of_set(set.name).sequence, sequence);
      if (offers.rows != nullptr) kernels.rows = offers.rows;
      for (size_t index = 0; index < kFormats.size(); ++index) {
        take_over(offers.fast[index], kernels.fast[index]);
        if (take_over(offers.formats[index], kernels.formats[index])) serving.at(index) = set.name;
      }
    }
  }
};

const Selection& selection() {
  static const Selection chosen;
  return chosen;
}

}  // namespace

Offers kernels_of_set(std::string_view name) {
  return kKernelSets
      .at(std::ranges::find(kKernelSets, name, &NamedKernels::name) - kKernelSets.begin())
      .offers;
}

void take_over(const SequenceKernels* offered, SequenceKernels& chosen) {
  if (offered == nullptr) return;
  if (offered->measure != nullptr) chosen = *offered;
  chosen.narrow = offered->narrow;
  chosen.wide = offered->wide;
}

const KernelSet& active_kernels() { return selection().kernels; }

const SequenceKernels& sequence_kernels() { return selection().sequence; }

const GemmKernel& select_gemm(const Storage& weights, DType x_dtype, Arithmetic arithmetic) {
  const FormatKernels& kernels = kernels_for(weights.dtype, weights.layout);
  if (arithmetic.exact_activations) return kernels.exact;
  if (kernels.int8.input.prepare != nullptr) return kernels.int8;
  if (x_dtype == DType::BFloat16 && kernels.bfloat16.input.prepare != nullptr)
    return kernels.bfloat16;
  return kernels.exact;
}

const GemmKernel& select_transposed_gemm(const Storage& weights, DType x_dtype,
                                         Arithmetic arithmetic) {
  if (weights.is_plain()) return select_gemm(weights, x_dtype, arithmetic);
  const GemmKernel& native = kernels_for(DType::BFloat16).bfloat16;
  const bool may_round = weights.dtype == DType::BFloat16 || !is_float(weights.dtype);
  const bool is_native = &select_gemm({DType::BFloat16}, x_dtype, arithmetic) == &native;
  return may_round && is_native ? native : kernels_for(DType::Float32).exact;
}

}  // namespace moemesh::cpu

namespace moemesh {

CpuInfo cpu_info() {
  CpuInfo info;
  info.isa = cpu::selection().best;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (set.supported()) info.supported.emplace_back(set.name);
  }
  for (const Format& format : kFormats) {
    if (!is_weight_format(format.dtype)) continue;
    const std::string_view isa = cpu::selection().serving.at(static_cast<size_t>(format.kernels));
    info.kernels.push_back({format.dtype, std::string(isa)});
  }
  const Topology& machine = topology();
  std::set<int> nodes;
  int threads = 0;
  for (const Topology::Core& core : machine.cores) {
    nodes.insert(core.numa_node);
    threads += core.threads;
  }
  info.topology = {static_cast<int>(machine.cores.size()), threads, static_cast<int>(nodes.size()),
                   machine.l2_bytes, machine.l3_bytes};
  return info;
}

}  // namespace moemesh
