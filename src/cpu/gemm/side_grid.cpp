#include "cpu/gemm/side_grid.h"

#include <algorithm>
#include <cstring>

#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {
namespace {

/// One item of each row of a panel, however the items lie.
void read_column(const SideGrid& grid, Range rows, int64_t item, float* out) {
  const std::byte* first = grid.address(rows.begin, item);
  if (grid.row_stride == 0 || rows.begin / grid.block.rows == (rows.end - 1) / grid.block.rows) {
    std::fill_n(out, kPanelRows, read_scalar(first, grid.dtype));
    return;
  }
  const bool is_half = grid.dtype == DType::Float16 || grid.dtype == DType::BFloat16;
  if (grid.block.rows > 1 || rows.size() < kPanelRows) {
    for (int64_t index = 0; index < kPanelRows; ++index) {
      const int64_t row = std::min(rows.begin + index, rows.end - 1);
      out[index] = read_scalar(grid.address(row, item), grid.dtype);
    }
  } else if (is_half) {
    std::byte halves[2 * kPanelRows];
    for (int64_t index = 0; index < kPanelRows; ++index) {
      std::memcpy(halves + 2 * index, first + index * grid.row_stride, 2);
    }
    const RowKernels& loops = row_kernels();
    (grid.dtype == DType::Float16 ? loops.from_float16 : loops.from_bfloat16)(halves, kPanelRows,
                                                                              out);
  } else {
    for (int64_t index = 0; index < kPanelRows; ++index) {
      out[index] = read_scalar(first + index * grid.row_stride, grid.dtype);
    }
  }
}

}  // namespace

void SideGrid::gather(Range rows, Range columns, int64_t step, float* out, int64_t out_step) const {
  const int64_t item_bytes = format_of(dtype).block_bytes;
  const int64_t per_transpose = 16 / item_bytes;
  const bool transposable = block.rows == 1 && rows.size() == kPanelRows &&
                            col_stride == item_bytes && items_per_row >= per_transpose;
  alignas(64) float held[16 * kPanelRows];
  Range held_items;
  int64_t item = std::min(columns.begin / block.cols, items_per_row - 1);
  for (int64_t col = columns.begin; col < columns.end; col += step, out += out_step) {
    if (col - item * block.cols >= block.cols && item + 1 < items_per_row) ++item;
    if (item >= held_items.end && transposable) {
      const int64_t first = std::min(item, items_per_row - per_transpose);
      held_items = {first, first + per_transpose};
      row_kernels().transpose_scales(address(rows.begin, first), row_stride, dtype, held);
    } else if (item >= held_items.end) {
      held_items = {item, item + 1};
      read_column(*this, rows, item, held);
    }
    std::memcpy(out, held + (item - held_items.begin) * kPanelRows, kPanelRows * sizeof(float));
  }
}

void SideGrid::prefetch(Range rows, Range columns) const {
  if (col_stride != format_of(dtype).block_bytes) return;
  const int64_t first = std::min(columns.begin / block.cols, items_per_row - 1);
  const int64_t last = std::min((columns.end - 1) / block.cols, items_per_row - 1);
  const std::byte* start = address(rows.begin, first);
  for (int64_t index = 0; index < ceil_div(rows.size(), block.rows); ++index) {
    for (int64_t byte = 0; byte <= (last - first) * col_stride; byte += 64) {
      __builtin_prefetch(start + index * row_stride + byte, 0, 2);
    }
  }
}

}  // namespace moemesh::cpu
