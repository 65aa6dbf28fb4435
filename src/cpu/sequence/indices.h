#pragma once

#include <cstring>

#include "cpu/gemm/float_rows.h"

namespace moemesh::cpu {

/// A plan's int32 or int64 tensor.
class Indices : public StridedRows {
 public:
  using StridedRows::StridedRows;

  [[nodiscard]] int64_t at(int64_t row, int64_t col) const {
    int32_t narrow = 0;
    int64_t wide = 0;
    if (dtype() == DType::Int32)
      return std::memcpy(&narrow, address(row, col), sizeof narrow), narrow;
    return std::memcpy(&wide, address(row, col), sizeof wide), wide;
  }

  /// The same, if it is from `least` to below `end`.
  [[nodiscard]] int64_t checked(std::string_view name, int64_t row, int64_t col, int64_t end,
                                int64_t least = 0) const {
    const int64_t index = at(row, col);
    if (index >= least && index < end) return index;
    fail("{} must be from {} to {}; got {}", name, least, end - 1, index);
  }
};

}  // namespace moemesh::cpu
