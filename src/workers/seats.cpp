#include "workers/seats.h"

#include <algorithm>

#include "core/topology.h"

namespace moemesh::workers {

int slice_of_seat(int seat, int threads) {
  const Topology& machine = topology();
  int core = static_cast<int>(seat * std::ssize(machine.cores) / threads);
  int slice = 0;
  while (slice + 1 < std::ssize(machine.slices) && (core -= machine.slices[slice].cores) >= 0)
    ++slice;
  return slice;
}

int seats_of_slice(int slice, int threads) {
  if (topology().slices.size() == 1) return threads;
  int seats = 0;
  for (int seat = 0; seat < threads; ++seat) seats += slice_of_seat(seat, threads) == slice ? 1 : 0;
  return std::max(seats, 1);
}

}  // namespace moemesh::workers
