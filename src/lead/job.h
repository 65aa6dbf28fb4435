// The slices that rank 0 leads: its own NUMA nodes, and those of any other ranks.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "dist/world.h"

namespace moemesh::lead {

class Spread;
class SlicedProgram;

struct Slice {
  int rank;
  int local;  ///< Its number in that rank's process.
};

struct Job : Resource {
  /// Before lead(), it has only this process's slices.
  static std::shared_ptr<Job> current();

  /// Until then, no program need ask for the job.
  static inline std::atomic<bool> has_ever_spread{false};

  [[nodiscard]] int ranks() const { return slices.back().rank + 1; }
  /// What each rank could take now. Ranks that share a limit each get a part of it.
  [[nodiscard]] Shape memory_of_ranks() const;
  /// The one that has this address, or null.
  [[nodiscard]] Spread* spread_at(const std::byte* address) const;

  dist::World* world = nullptr;  ///< Null with one rank.
  std::vector<Slice> slices;
  /// Ranks share alike, and the slices of a rank as they share its cores.
  std::vector<double> portions;
  /// Whether all have the same kernels, and so give the same bits for the same work.
  bool are_alike = true;

  /// For all below, and for the state of each Spread.
  std::recursive_mutex mutex;
  std::map<const std::byte*, Spread*> spreads;
  std::map<std::vector<int64_t>, std::shared_ptr<SlicedProgram>> programs;
  uint64_t last_number = 0;
};

/// Joins the other ranks as their leader.
std::shared_ptr<Job> lead();

}  // namespace moemesh::lead
