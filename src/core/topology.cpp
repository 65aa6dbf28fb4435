#include "core/topology.h"

#include <hwloc.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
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
                            line.find(":cpu:") != std::string::npos ||
                            line.find(",cpu:") != std::string::npos;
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

/// Of a core whose own node has no memory, the first node of the smallest part that has some.
int nearest_node(const hwloc_obj& thread) {
  const hwloc_obj* part = &thread;
  while (part->parent != nullptr && hwloc_bitmap_iszero(part->nodeset) != 0) part = part->parent;
  return std::max(hwloc_bitmap_first(part->nodeset), 0);
}

/// The topology, with hwloc's own form of it for binding.
struct Known {
  Machine machine = load_machine();
  Topology topology;
  std::vector<CpuSet> cpus_of_slice;
};

void add_to_slice(Known& known, const hwloc_obj& thread, bool is_new_core) {
  const char* setting = std::getenv("MOEMESH_NUMA");
  std::vector<Topology::Slice>& slices = known.topology.slices;
  const int node = known.topology.cores.back().numa_node;
  const bool is_off = setting != nullptr && std::string_view(setting) == "off";
  const size_t slice =
      is_off ? 0 : std::ranges::find(slices, node, &Topology::Slice::numa_node) - slices.begin();
  if (slice == slices.size()) {
    slices.push_back({node, 0});
    known.cpus_of_slice.emplace_back(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  }
  slices[slice].cores += is_new_core ? 1 : 0;
  hwloc_bitmap_set(known.cpus_of_slice[slice].get(), thread.os_index);
}

Known read_topology() {
  Known known;
  const Machine& machine = known.machine;
  const CpuSet allowed(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  // The thread's own, since the threads that it starts inherit that.
  if (hwloc_get_cpubind(machine.get(), allowed.get(), HWLOC_CPUBIND_THREAD) != 0) {
    hwloc_bitmap_fill(allowed.get());
  }

  Topology& found = known.topology;
  for_each_within(machine.get(), HWLOC_OBJ_PU, allowed.get(), [&](hwloc_obj& thread) {
    const hwloc_obj* core = hwloc_get_ancestor_obj_by_type(machine.get(), HWLOC_OBJ_CORE, &thread);
    const int number = hwloc_bitmap_first((core != nullptr ? *core : thread).complete_cpuset);
    if (found.cores.empty() || found.cores.back().number != number) {
      const int node = nearest_node(thread);
      found.cores.push_back({number, 0, node});
    }
    add_to_slice(known, thread, ++found.cores.back().threads == 1);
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
  if (found.slices.empty()) found.slices = {{0, 1}};
  return known;
}

const Known& known_machine() {
  static std::atomic<const Known*> read{nullptr};  // Outlives calls made during exit.
  if (read != nullptr) return *read;
  // A fork meanwhile would leave the child with hwloc's own lock held.
  const auto lock = brief_lock();
  if (read == nullptr) read = new Known(read_topology());
  return *read;
}

}  // namespace

int Topology::usable_cores() const {
  const int count = std::max(static_cast<int>(cores.size()), 1);
  return quota > 0 ? std::min(count, quota) : count;
}

const Topology& topology() { return known_machine().topology; }

void run_on_slice(int slice, bool stays) {
  thread_local int bound_to = -1;
  const Known& known = known_machine();
  hwloc_topology_t machine = known.machine.get();
  thread_local bool is_refused =
      known.cpus_of_slice.size() < 2 || hwloc_topology_is_thissystem(machine) == 0;
  if (is_refused) return;
  hwloc_const_cpuset_t cpus = known.cpus_of_slice.at(slice).get();
  // llama.cpp's --numa may have moved a thread since it was bound.
  const bool is_there = hwloc_bitmap_isset(cpus, sched_getcpu()) != 0;
  if (is_there && (!stays || bound_to == slice)) return;
  const CpuSet before(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  is_refused = hwloc_get_cpubind(machine, before.get(), HWLOC_CPUBIND_THREAD) != 0 ||
               hwloc_set_cpubind(machine, cpus, HWLOC_CPUBIND_THREAD) != 0;
  bound_to = stays ? slice : -1;
  if (!stays && !is_refused) hwloc_set_cpubind(machine, before.get(), HWLOC_CPUBIND_THREAD);
}

void prefer_slice(int slice, void* pages, int64_t bytes) {
  const Known& known = known_machine();
  if (known.topology.slices.size() < 2) return;
  const CpuSet node(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  hwloc_bitmap_only(node.get(), known.topology.slices.at(slice).numa_node);
  hwloc_set_area_membind(known.machine.get(), pages, bytes, node.get(), HWLOC_MEMBIND_BIND,
                         HWLOC_MEMBIND_BYNODESET);
}

}  // namespace moemesh
