#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/gemm/kernels/contract.h"
#include "cpu/gemm/side_grid.h"
#include "moemesh/tensor.h"
#include "workers/kernels.h"

namespace moemesh::cpu {

/// The bytes that `depth` columns of one panel take.
constexpr int64_t panel_bytes(DType format, int64_t depth, Layout layout = Layout::Packed) {
  return depth / panel_block_values(format) * panel_block_row_bytes(format, layout) * kPanelRows;
}

/// The rows that a product takes of such weights' transpose start at a multiple of this.
inline int transposed_row_unit(const Storage& weights) {
  return weights.is_plain() ? kPanelRows : panel_block_values(weights.dtype);
}

/// The same region as kStreams equal parts that the cursor walks at once.
PrefetchShare side_by_side(PrefetchShare region);

/// One [out, in] matrix of a weight that outlives it, cheap enough for a task to make. It hands out
/// pieces of panels, whatever its layout. Rows and columns past its edges read as zeros.
struct Matrix {
  /// The matrix at `index` of the dims before the last two. Only those may be a list.
  Matrix(const Tensor& weight, std::span<const int64_t> index);
  explicit Matrix(const Tensor& weight, int64_t expert = 0)
      : Matrix(weight, {&expert, static_cast<size_t>(weight.ndim() - 2)}) {}

  /// The matrix by which a gradient is multiplied. Floats in place only swap their strides. Other
  /// weights become `turned`, which serves nothing but multiply() and transposed().
  [[nodiscard]] Matrix transposed() const;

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
  /// As many of those rows' bytes as follow each other in memory.
  [[nodiscard]] std::span<const std::byte> first_run(Range row_range) const;
  /// The distance between rows `count` apart: whole panels if packed, else rows as stored.
  [[nodiscard]] int64_t bytes_across(int64_t count) const {
    return (packed ? count / kPanelRows : count) * row_stride;
  }
  void prefetch_scales(int64_t row, Range depth) const;

  [[nodiscard]] bool is_row_major() const {
    return col_stride == format_of(format).block_bytes && format_of(format).block_rows == 1;
  }
  /// Only where a block is one value or one word.
  [[nodiscard]] bool is_column_major() const {
    return !packed && !is_row_major() && format_of(format).block_bytes <= 4 &&
           row_stride == format_of(format).block_bytes;
  }

  const std::byte* data = nullptr;
  DType format;
  Layout layout;
  bool packed;
  bool turned = false;  ///< `rows` and `cols` are those of the stored matrix's transpose
  int64_t rows;
  int64_t cols;
  int64_t row_stride = 0;  ///< to the next cell
  int64_t col_stride = 0;

 private:
  [[nodiscard]] const std::byte* address(int64_t row, int64_t col) const;
  void repack_edge(Scratch& scratch, int64_t row, Range depth, std::byte* panel) const;
  void repack_awq(int64_t row, Range depth, std::byte* panel) const;
  void gather_sides(Scratch::Frame& frame, int64_t row, Range depth, PanelPiece& piece) const;
  [[nodiscard]] SideGrid grid(Side side) const;

  // Of a panel's block. A division for each piece would cost one token some percent.
  int block_shift_;
  int block_row_bytes_;
  const Tensor* sides_of_ = nullptr;  // outlives this
  int64_t side_offsets_[kSides.size()] = {};
};

}  // namespace moemesh::cpu
