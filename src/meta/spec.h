#pragma once

#include <vector>

#include "moemesh/tensor.h"

namespace moemesh::meta {

/// What a shape function says about one output.
struct Spec {
  Shape shape;
  DType dtype;
};

/// The result of a shape function, in the order of the op's outputs. Shape functions read no data,
/// so they serve global and local shapes alike. The dispatch adds the op's name to their errors.
using Specs = std::vector<Spec>;

}  // namespace moemesh::meta
