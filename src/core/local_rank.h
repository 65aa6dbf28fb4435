#pragma once

#include <cstdlib>

namespace moemesh {

/// This process's number among those that its launcher started on this host; 0 without a launcher.
inline int local_rank() {
  // Slurm comes last: another launcher inside a Slurm job passes its variable on unchanged.
  for (const char* name :
       {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  return 0;
}

}  // namespace moemesh
