#pragma once

#include "program/program.h"

namespace moemesh::program {

/// Leaves out the nodes and gradients that reach neither a result nor the caller's memory, and the
/// copies whose readers can take a view instead. No bit of what remains changes.
void simplify(Program& program);

}  // namespace moemesh::program
