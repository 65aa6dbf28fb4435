#include "cpu/gemm/isa.h"

#include <array>
#include <cstdint>
#include <cstdlib>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "core/check.h"

namespace moemesh::cpu {
namespace {

#ifdef __x86_64__
// The compiler's checks include that the operating system saves the wider registers.
bool has_avx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  __builtin_cpu_init();
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
bool has_avx_vnni() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 &&
         (eax & bit_AVXVNNI) != 0;
}
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl");
}
bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
bool has_avx512_bf16() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }
// No flag says how fast gathers or prefetches are. AVX512-FP16 marks this core and its successors.
bool is_sapphire_rapids() {
  constexpr unsigned kAvx512Fp16 = 1U << 23;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return has_avx512_bf16() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kAvx512Fp16) != 0;
}
// From Linux 5.16, whose headers the builder may lack.
constexpr int kGetSupportedStates = 0x1021;
constexpr int kRequestState = 0x1023;
constexpr int kTileData = 18;
bool has_amx() {
  constexpr unsigned kBFloat16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  uint64_t states = 0;
  return has_avx512_bf16() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBFloat16TileAndInt8) == kBFloat16TileAndInt8 &&
         syscall(SYS_arch_prctl, kGetSupportedStates, &states) == 0 &&
         (states >> kTileData & 1) != 0;
}
bool ask_for_amx() { return syscall(SYS_arch_prctl, kRequestState, kTileData) == 0; }
#elif defined(__aarch64__) && defined(__linux__)
bool has_neon_dot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool has_neon_i8mm() { return has_neon_dot() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0; }
#elif defined(__aarch64__)
bool has_neon_dot() { return false; }
bool has_neon_i8mm() { return false; }
#endif

constexpr std::array kInstructionSets = {
    InstructionSet{"generic", [] { return true; }},
#ifdef __x86_64__
    InstructionSet{"avx2", has_avx2},
    InstructionSet{"avx_vnni", has_avx_vnni},
    InstructionSet{"avx512_bw", has_avx512},
    InstructionSet{"avx512_vnni", has_avx512_vnni},
    InstructionSet{"avx512_bf16", has_avx512_bf16},
    InstructionSet{"avx512_gather", is_sapphire_rapids},
    InstructionSet{"amx", has_amx, ask_for_amx},
#elif defined(__aarch64__)
    InstructionSet{"neon_base", [] { return true; }},
    InstructionSet{"neon_dot", has_neon_dot},
    InstructionSet{"neon_i8mm", has_neon_i8mm},
#endif
};

}  // namespace

std::span<const InstructionSet> instruction_sets() { return kInstructionSets; }

bool reads_pages_side_by_side_faster() {
#ifdef __x86_64__
  static const bool is_faster = is_sapphire_rapids();
  return is_faster;
#else
  return false;
#endif
}

std::span<const InstructionSet> allowed_sets() {
  const char* variable = std::getenv("MOEMESH_ISA");
  const std::string cap = variable != nullptr ? variable : "";
  std::span<const InstructionSet> sets = instruction_sets();
  const auto is_named = [&](const InstructionSet& set) {
    if (cap.empty()) return set.switch_on == nullptr;
    return set.name == cap || ((cap == "avx512" || cap == "neon") && set.name.starts_with(cap));
  };
  while (!sets.empty() && !is_named(sets.back())) sets = sets.first(sets.size() - 1);
  if (!sets.empty()) return sets;
  // Of another architecture's sets, this one can run only the portable part.
  if (cap == "avx2" || cap == "avx512" || cap == "neon") return instruction_sets().first(1);
  std::string names;
  for (const InstructionSet& set : instruction_sets()) names.append(", ").append(set.name);
  fail("MOEMESH_ISA is '{}'; expected one of avx512, neon{}", cap, names);
}

}  // namespace moemesh::cpu
