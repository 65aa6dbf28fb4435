#include <sched.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include <thread>

#include "core/context.h"

namespace moemesh {
namespace {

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

}  // namespace

int usable_cores() {
  int64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::clamp<int64_t>(std::min(cores, cgroup_quota()), 1, kMostThreads));
}

}  // namespace moemesh
