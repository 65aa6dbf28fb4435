#pragma once

#include <span>
#include <string_view>

namespace moemesh::cpu {

struct InstructionSet {
  std::string_view name;
  bool (*supported)();  ///< by both the CPU and the operating system
  /// Asks the operating system for a matrix unit. None has been timed as faster yet, so such a set
  /// runs only where MOEMESH_ISA names it.
  bool (*switch_on)() = nullptr;
};

/// Every set in this build, from the oldest to the best.
std::span<const InstructionSet> instruction_sets();

/// The sets that MOEMESH_ISA allows: up to the last one that it names, alone or as a family.
/// Without it, all that need no switching on.
std::span<const InstructionSet> allowed_sets();

/// Whether memory serves several pages at once faster than one stream.
bool reads_pages_side_by_side_faster();

}  // namespace moemesh::cpu
