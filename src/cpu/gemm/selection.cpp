#include "cpu/gemm/selection.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <set>

#include "core/check.h"
#include "core/topology.h"
#include "cpu/gemm/isa.h"
#include "cpu/gemm/kernels/sets.h"
#include "cpu/gemm/matrix_unit_check.h"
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
    NamedKernels{"amx", {&kAmxKernels, &kAmxSequence}},
#elif defined(__aarch64__)
    NamedKernels{"neon_base", {&kNeonKernels, &kNeonSequence}},
    NamedKernels{"neon_dot", {&kNeonDotKernels}},
    NamedKernels{"neon_i8mm", {&kNeonI8mmKernels}},
#endif
};

bool take_over(const GemmKernel& offered, GemmKernel& chosen) {
  if (offered.input.prepare != nullptr) {
    chosen = offered;
  } else if (offered.matrix.run != nullptr) {
    chosen.matrix = offered.matrix;
    chosen.spin = offered.spin;
  } else {
    return false;
  }
  return true;
}

struct Selection {
  AllKernels all;
  std::string_view best;
  std::array<std::string_view, kFormats.size()> serving;

  Selection() {
    for (const InstructionSet& set : allowed_sets()) {
      if (!set.supported() || (set.switch_on != nullptr && !passes_its_check(set))) continue;
      best = set.name;
      const auto served = all.take_over(kernels_of_set(set.name));
      for (size_t index = 0; index < kFormats.size(); ++index) {
        if (served[index]) serving.at(index) = set.name;
      }
    }
  }

  [[nodiscard]] bool passes_its_check(const InstructionSet& set) const {
    const auto with_it = std::make_unique<AllKernels>(all);
    with_it->take_over(kernels_of_set(set.name));
    const bool is_on = set.switch_on();
    if (is_on && matrix_unit_agrees(*with_it, all)) return true;
    std::fputs(fmt::format("moemesh: {} stays unused, since {}\n", set.name,
                           is_on ? "its results differ" : "the system has refused it")
                   .c_str(),
               stderr);
    return false;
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

std::bitset<kFormats.size()> AllKernels::take_over(Offers offers) {
  if (const SequenceKernels* offered = offers.sequence) {
    if (offered->measure != nullptr) sequence = *offered;
    sequence.narrow = offered->narrow;
    sequence.wide = offered->wide;
    if (offered->round_keys != nullptr) sequence.round_keys = offered->round_keys;
    if (offered->round_values != nullptr) sequence.round_values = offered->round_values;
  }
  const auto take_format = [](const FormatKernels& offered, FormatKernels& chosen) {
    const bool is_whole = offered.exact.input.prepare != nullptr;
    if (is_whole) chosen = offered;
    const bool has_int8 = cpu::take_over(offered.int8, chosen.int8);
    return cpu::take_over(offered.bfloat16, chosen.bfloat16) || has_int8 || is_whole;
  };
  if (offers.kernels->rows != nullptr) products.rows = offers.kernels->rows;
  std::bitset<kFormats.size()> served;
  for (size_t index = 0; index < kFormats.size(); ++index) {
    take_format(offers.kernels->fast[index], products.fast[index]);
    served[index] = take_format(offers.kernels->formats[index], products.formats[index]);
  }
  return served;
}

const KernelSet& active_kernels() { return selection().all.products; }

const SequenceKernels& sequence_kernels() { return selection().all.sequence; }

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
