#include "dist/host_cores.h"

#include <sched.h>

#include <algorithm>

#include "core/context.h"

namespace moemesh::dist {

// Each core that this rank may use counts in equal parts for all the ranks that may use it.
int share_of_cores(Communicator& communicator) {
  std::vector<int> allowed;
#ifdef __linux__
  allowed.resize(CPU_SETSIZE);
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) allowed[core] = CPU_ISSET(core, &cores) ? 1 : 0;
  }
#endif
  std::vector<int> users = allowed;
  users.push_back(1);
  communicator.sum_on_host(users);
  double share = 0;
  for (size_t core = 0; core < allowed.size(); ++core) {
    if (allowed[core] != 0) share += 1.0 / users[core];
  }
  // Fewer usable cores than allowed ones means a quota, and that is one for all the host's ranks.
  if (usable_cores() != std::count(allowed.begin(), allowed.end(), 1)) {
    const double quota_share = static_cast<double>(usable_cores()) / users.back();
    share = share > 0 ? std::min(share, quota_share) : quota_share;
  }
  return static_cast<int>(share + 1e-6);
}

}  // namespace moemesh::dist
