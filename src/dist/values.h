// Fingerprints of values, by which ranks find that an array is not the same on all of them.
#pragma once

#include <cstdint>
#include <functional>

#include "moemesh/tensor.h"

namespace moemesh::dist {

/// Reads every value, wherever it lies, and does not depend on strides. `on_read` gets each stretch
/// of a large array once that has been read.
uint64_t fingerprint_values(const Tensor& array,
                            const std::function<void(const Tensor&)>& on_read = {});

}  // namespace moemesh::dist
