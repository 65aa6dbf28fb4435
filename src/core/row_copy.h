#pragma once

#include <cstddef>
#include <cstdint>

#include "moemesh/dtype.h"

namespace moemesh {

/// Items that lie a fixed number of bytes apart on both sides, aligned or not.
struct RowCopy {
  std::byte* to;
  const std::byte* from;
  int64_t to_stride;
  int64_t from_stride;
  int64_t count;
  int64_t item_bytes;  ///< of the target
};
using CopyRow = void (*)(const RowCopy&);

/// Throws if the one cannot be made from the other.
CopyRow row_copier(DType to, DType from);

}  // namespace moemesh
