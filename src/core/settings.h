#pragma once

namespace moemesh {

/// The cores that affinity and cgroup quotas leave to this process.
int usable_cores();

/// Sets what num_threads() gives until the user chooses, so that ranks can share a host's cores.
void set_default_num_threads(int count);

}  // namespace moemesh
