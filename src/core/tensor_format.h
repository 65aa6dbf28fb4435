// A tensor's format is all but its shape and values: dtype, layout, and kind of separate scales.
#pragma once

#include <optional>

#include "moemesh/tensor.h"

namespace moemesh {

/// The separate scales of a tensor, or of a list's first part; they show what kind all have.
inline const Tensor& leading_scales(const Tensor& tensor) {
  return tensor.is_list() ? tensor.parts().front().scales() : tensor.scales();
}

/// Uninitialised host memory in the format of `model`, or in that with another layout.
Tensor empty_like(const Tensor& model, const Shape& shape, std::optional<Layout> layout = {});

}  // namespace moemesh
