#pragma once

#include "dist/communicator.h"

namespace moemesh::dist {

/// The threads that this rank may take beside the ranks that it has just connected to.
int share_of_cores(Communicator& communicator);

}  // namespace moemesh::dist
