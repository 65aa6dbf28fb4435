// Finds the user's MPI, and the plug-in that suits it.
#pragma once

#include <memory>

#include "dist/communicator.h"

namespace moemesh::dist {

/// Throws if there is none, or if it does not see the ranks that the launcher has `announced`.
std::unique_ptr<Communicator> open_communicator(int announced);

}  // namespace moemesh::dist
