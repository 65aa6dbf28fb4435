#pragma once

#include <cstddef>
#include <cstdint>

#include "moemesh/storage.h"
#include "workers/kernels.h"

namespace moemesh::cpu {

/// One matrix's scales, zero points or the like: an item for each block of its rows and columns.
struct SideGrid {
  /// For every `step` of `columns`, writes a float for each row of the panel `rows`, and moves
  /// `out` on by `out_step` floats. Past the matrix's edges, the last item repeats.
  void gather(Range rows, Range columns, int64_t step, float* out, int64_t out_step) const;
  void prefetch(Range rows, Range columns) const;

  [[nodiscard]] const std::byte* address(int64_t row, int64_t item) const {
    return data + row / block.rows * row_stride + item * col_stride;
  }

  const std::byte* data;
  DType dtype;
  ScaleBlock block;
  int64_t items_per_row;
  int64_t row_stride;
  int64_t col_stride;
};

}  // namespace moemesh::cpu
