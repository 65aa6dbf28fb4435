#pragma once

#include "moemesh/tensor.h"

namespace moemesh::meta {

/// What a shape function says about one output.
struct Spec {
  Dims shape;
  DType dtype;
  bool present = true;  ///< Only an output that the YAML calls optional may be absent.

  /// A tensor without data, or none.
  [[nodiscard]] Tensor outline() const {
    return present ? Tensor::view(nullptr, shape, dtype) : Tensor();
  }
};

inline constexpr size_t kUsualOutputs = 4;

/// The result of a shape function, in the order of the op's outputs. Shape functions read no data,
/// so they serve global and local shapes alike. The dispatch adds the op's name to their errors.
using Specs = SmallVector<Spec, kUsualOutputs>;

}  // namespace moemesh::meta
