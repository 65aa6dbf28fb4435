#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels/contract.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// A range of rows or columns.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// The bytes that `depth` columns of one panel take.
constexpr int64_t panel_bytes(DType format, int64_t depth) {
  return depth / panel_block_values(format) * panel_block_row_bytes(format) * kPanelRows;
}

/// One [out, in] weight matrix, as plain numbers that a task can afford to copy. It hands out
/// pieces of panels, whatever its layout. Rows and columns past its edges read as zeros.
struct Matrix {
  /// A 2-d tensor, or one expert of a 3-d tensor or list.
  explicit Matrix(const Tensor& weight, int64_t expert = 0);

  /// Writes columns `depth` of the panel that starts at `row`.
  void repack(int64_t row, Range depth, std::byte* panel, PrefetchShare prefetch) const;

  /// The same columns, in place if the matrix is packed, else in this thread's scratch.
  [[nodiscard]] PanelPiece piece(int64_t row, Range depth, PrefetchShare prefetch) const;

  /// The same columns of row-major weights, as they are stored.
  [[nodiscard]] PanelPiece stored_rows(int64_t row, Range depth) const {
    return {address(row, depth.begin), nullptr, depth.size(), row_stride};
  }

  /// Where those rows and columns lie in memory, and how many bytes they are.
  [[nodiscard]] PrefetchShare locate(Range row_range, Range depth, PrefetchCursor& cursor) const;
  void prefetch_scales(int64_t row, Range depth) const;

  [[nodiscard]] bool is_row_major() const { return col_stride == format_of(format).block_bytes; }
  [[nodiscard]] bool is_column_major() const {
    return !packed && !is_row_major() && format_of(format).block_values == 1 &&
           row_stride == format_of(format).block_bytes;
  }

  const std::byte* data = nullptr;
  DType format;
  bool packed;
  int64_t rows;
  int64_t cols;
  int64_t row_stride = 0;  ///< to the next panel, if packed
  int64_t col_stride = 0;  ///< to the next block

 private:
  [[nodiscard]] const std::byte* address(int64_t row, int64_t col) const;
  [[nodiscard]] const std::byte* scale_address(int64_t row, int64_t col) const;
  void repack_edge(int64_t row, Range depth, std::byte* panel) const;
  void gather_scales(int64_t row, Range depth, float* out) const;

  const std::byte* scales_ = nullptr;
  DType scale_dtype_ = DType::Float32;
  ScaleBlock scale_block_;
  int64_t scale_row_stride_ = 0;
  int64_t scale_col_stride_ = 0;
};

}  // namespace moemesh::cpu
