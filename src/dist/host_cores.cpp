#include "dist/host_cores.h"

#include <algorithm>

#include "core/topology.h"

namespace moemesh::dist {

// Each core that this rank may use counts in equal parts for all the ranks that may use it.
int share_of_cores(Communicator& communicator) {
  // As many as Linux has at most, since all ranks must send the same number.
  constexpr int kCoreNumbers = 8192;
  const Topology& machine = topology();
  std::vector<int> users(kCoreNumbers + 1);
  for (const Topology::Core& core : machine.cores) users[core.number % kCoreNumbers] = 1;
  users.back() = 1;
  communicator.sum_on_host(users);
  double share = 0;
  for (const Topology::Core& core : machine.cores) share += 1.0 / users[core.number % kCoreNumbers];
  // A quota is one for all the host's ranks.
  if (machine.quota > 0) share = std::min(share, static_cast<double>(machine.quota) / users.back());
  return static_cast<int>(share + 1e-6);
}

}  // namespace moemesh::dist
