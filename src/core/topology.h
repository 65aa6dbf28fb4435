// The part of the machine that this process may use, as hwloc sees it.
#pragma once

#include <cstdint>
#include <vector>

namespace moemesh {

struct Topology {
  struct Core {
    int number;     ///< The same in every process of a host.
    int threads;    ///< Its hardware threads that the affinity and the cgroup allow.
    int numa_node;  ///< The nearest that has memory for this process, by the system's numbers.
  };

  /// The cores of one NUMA node. There is one for all, with MOEMESH_NUMA=off.
  struct Slice {
    int numa_node;
    int cores;
  };

  std::vector<Core> cores;
  std::vector<Slice> slices;
  int quota = 0;         ///< The cores' worth of time that the cgroups pay for; 0 for no limit.
  int64_t l2_bytes = 0;  ///< Of the smallest such cache; 0 if the system does not tell.
  int64_t l3_bytes = 0;  ///< Of all that the cores reach.

  [[nodiscard]] int usable_cores() const;
};

/// Read at the first call. HWLOC_SYNTHETIC and HWLOC_XMLFILE give a made-up machine.
const Topology& topology();

// These two do nothing where there is one slice, or where the system refuses.

/// Moves this thread to the slice's cores. Unless it `stays`, it may then run anywhere as before,
/// and so may the threads that it starts.
void run_on_slice(int slice, bool stays);

/// Asks that these untouched pages come from the slice's node, while that has any.
void prefer_slice(int slice, void* pages, int64_t bytes);

}  // namespace moemesh
