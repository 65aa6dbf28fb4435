// Which slice of this process each worker serves.
#pragma once

namespace moemesh::workers {

/// The slices share the threads as they share the cores.
int slice_of_seat(int seat, int threads);

/// At least 1, since others take over a slice that has none.
int seats_of_slice(int slice, int threads);

}  // namespace moemesh::workers
