#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/gemm/kernels/contract.h"
#include "cpu/runtime/team.h"
#include "moemesh/tensor.h"

namespace moemesh::cpu {

/// The bytes that `depth` columns of one panel take.
constexpr int64_t panel_bytes(DType format, int64_t depth) {
  return depth / panel_block_values(format) * panel_block_row_bytes(format) * kPanelRows;
}

/// One [out, in] weight matrix, as plain numbers that a task can afford to copy. It hands out
/// pieces of panels, whatever its layout. Rows and columns past its edges read as zeros.
struct Matrix {
  /// The matrix at `index` of the dims before the last two. Only those may be a list.
  Matrix(const Tensor& weight, std::span<const int64_t> index);
  explicit Matrix(const Tensor& weight, int64_t expert = 0)
      : Matrix(weight, {&expert, static_cast<size_t>(weight.ndim() - 2)}) {}

  /// Writes columns `depth` of the panel that starts at `row`.
  void repack(Scratch& scratch, int64_t row, Range depth, std::byte* panel,
              PrefetchShare prefetch) const;

  /// The same columns, in place if the matrix is packed, else in `frame`.
  [[nodiscard]] PanelPiece piece(Scratch::Frame& frame, int64_t row, Range depth,
                                 PrefetchShare prefetch) const;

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
  void repack_edge(Scratch& scratch, int64_t row, Range depth, std::byte* panel) const;
  void gather_scales(int64_t row, Range depth, float* out) const;

  const std::byte* scales_ = nullptr;
  DType scale_dtype_ = DType::Float32;
  ScaleBlock scale_block_;
  int64_t scale_row_stride_ = 0;
  int64_t scale_col_stride_ = 0;
};

}  // namespace moemesh::cpu
