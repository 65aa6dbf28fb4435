#pragma once

#include <string_view>

#include "moemesh/spmd.h"
#include "spmd/layout.h"

namespace moemesh::spmd {

/// What it takes to bring `tensor` into the placements `to`, and to hold it there.
SpmdTensor report(std::string_view name, const Spec& tensor, const Shape& mesh,
                  const Placements& to);

}  // namespace moemesh::spmd
