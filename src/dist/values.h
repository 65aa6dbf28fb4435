// Fingerprints of values, by which ranks find that an array is not the same on all of them.
#pragma once

#include <cstdint>

#include "dist/state.h"
#include "moemesh/tensor.h"

namespace moemesh::dist {

// Up to how many bytes an array is read in full. Of a larger one, 64 places are.
inline constexpr int64_t kShardedBytes = 1 << 20;   ///< for what is read once
inline constexpr int64_t kOperandBytes = 64 << 10;  ///< for what is read at every call

/// Does not depend on strides. An array on a device is not read, and gives 0.
uint64_t fingerprint_values(const Tensor& array, int64_t in_full_up_to);

/// What `op` starts from with a plain array: that fingerprint, or a sketch for floats that are not
/// packed. Those may be activations, which ranks on different processors round differently.
Lineage lineage_of(std::string_view op, const Tensor& array, int64_t in_full_up_to);

}  // namespace moemesh::dist
