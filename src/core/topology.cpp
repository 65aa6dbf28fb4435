#include "core/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <limits>
#include <memory>
#include <string>

#include "core/brief_lock.h"
#include "core/check.h"

namespace moemesh {
namespace {

// hwloc knows a cgroup's cores, but not its share of their time.
constexpr int64_t kNoQuota = std::numeric_limits<int>::max();

/// The cores that one cgroup's quota pays for, under cgroup v2 or v1.
int64_t quota_of_group(const std::string& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup" + group + "/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu" + group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu" + group + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::max<int64_t>(quota / period, 1) : kNoQuota;
}

/// The tightest quota from this process's cgroup up to the root.
int64_t cgroup_quota() {
  int64_t cores = quota_of_group("");
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const bool limits_cpu = line.starts_with("0::") || line.find(":cpu,") != std::string::npos ||
                            line.find(":cpu:") != std::string::npos;
    const size_t path = line.find('/');
    if (!limits_cpu || path == std::string::npos) continue;
    for (std::string group = line.substr(path); !group.empty(); group.resize(group.rfind('/'))) {
      cores = std::min(cores, quota_of_group(group));
    }
  }
  return cores;
}

using Machine = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

void require_done(int status) {
  if (status != 0) fail<Error>("hwloc cannot read this machine: {}", std::strerror(errno));
}

Machine load_machine() {
  hwloc_topology_t handle = nullptr;
  require_done(hwloc_topology_init(&handle));
  Machine machine(handle, hwloc_topology_destroy);
  // Otherwise hwloc moves the calling thread from core to core to question each.
  require_done(hwloc_topology_set_flags(handle, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING));
  require_done(hwloc_topology_load(handle));
  return machine;
}

/// Calls visit(object) for each of this type that has one of `allowed`.
template <class Visit>
void for_each_within(hwloc_topology_t machine, hwloc_obj_type_t type, hwloc_const_cpuset_t allowed,
                     const Visit& visit) {
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_covering_cpuset_by_type(machine, allowed, type, object));) {
    visit(*object);
  }
}

Topology read_topology() {
  const Machine machine = load_machine();
  const CpuSet allowed(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  // The thread's own, since the threads that it starts inherit that.
  if (hwloc_get_cpubind(machine.get(), allowed.get(), HWLOC_CPUBIND_THREAD) != 0) {
    hwloc_bitmap_fill(allowed.get());
  }

  Topology found;
  for_each_within(machine.get(), HWLOC_OBJ_PU, allowed.get(), [&](hwloc_obj& thread) {
    const hwloc_obj* core = hwloc_get_ancestor_obj_by_type(machine.get(), HWLOC_OBJ_CORE, &thread);
    const int number = hwloc_bitmap_first((core != nullptr ? *core : thread).complete_cpuset);
    if (found.cores.empty() || found.cores.back().number != number) {
      const int node = hwloc_bitmap_first(thread.nodeset);
      const int any = hwloc_bitmap_first(hwloc_topology_get_topology_nodeset(machine.get()));
      found.cores.push_back({number, 0, node >= 0 ? node : any});
    }
    ++found.cores.back().threads;
  });
  for_each_within(machine.get(), HWLOC_OBJ_L2CACHE, allowed.get(), [&](const hwloc_obj& cache) {
    const auto bytes = static_cast<int64_t>(cache.attr->cache.size);
    found.l2_bytes = found.l2_bytes == 0 ? bytes : std::min(found.l2_bytes, bytes);
  });
  for_each_within(machine.get(), HWLOC_OBJ_L3CACHE, allowed.get(), [&](const hwloc_obj& cache) {
    found.l3_bytes += static_cast<int64_t>(cache.attr->cache.size);
  });
  const int64_t quota = cgroup_quota();
  found.quota = quota == kNoQuota ? 0 : static_cast<int>(quota);
  return found;
}

}  // namespace

int Topology::usable_cores() const {
  const int count = std::max(static_cast<int>(cores.size()), 1);
  return quota > 0 ? std::min(count, quota) : count;
}

const Topology& topology() {
  static const Topology* read = nullptr;  // Outlives calls made during exit.
  // A fork meanwhile would leave the child with hwloc's own lock held.
  const auto lock = brief_lock();
  if (read == nullptr) read = new Topology(read_topology());
  return *read;
}

}  // namespace moemesh
