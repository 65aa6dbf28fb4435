#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "moemesh/tensor.h"

namespace moemesh::dist {

/// What ranks that are led hold from one order to the next.
struct Residents {
  std::map<uint64_t, Tensor> tensors;
  // Only on rank 0:
  uint64_t last_number = 0;
  /// For memory of the caller that every rank has a copy of, that copy's number.
  std::map<const std::byte*, uint64_t> copy_at;
};

}  // namespace moemesh::dist
