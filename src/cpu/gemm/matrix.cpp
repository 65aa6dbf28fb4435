#include "cpu/gemm/matrix.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/check.h"
#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {

Matrix::Matrix(const Tensor& weight, std::span<const int64_t> index)
    : format(weight.dtype()),
      packed(weight.layout() == Layout::Packed),
      rows(weight.size(-2)),
      cols(weight.size(-1)) {
  const Tensor& source = weight.is_list() ? weight.parts()[index[0]] : weight;
  if (weight.is_list()) index = index.subspan(1);
  const auto start = [index](const Tensor& tensor) {
    return tensor.bytes() + std::inner_product(index.begin(), index.end(),
                                               tensor.byte_strides().begin(), int64_t{0});
  };
  data = start(source);
  row_stride = source.byte_strides().end()[-2];
  col_stride = source.byte_strides().back();
  if (!source.storage().scale_dtype) return;
  const Tensor& scales = source.scales();
  scales_ = start(scales);
  scale_dtype_ = scales.dtype();
  scale_block_ = source.scale_block();
  scale_row_stride_ = scales.stride(-2);
  scale_col_stride_ = scales.stride(-1);
}

const std::byte* Matrix::address(int64_t row, int64_t col) const {
  if (packed)
    return data + row / kPanelRows * row_stride + col / panel_block_values(format) * col_stride;
  return data + row * row_stride + col / format_of(format).block_values * col_stride;
}

const std::byte* Matrix::scale_address(int64_t row, int64_t col) const {
  return scales_ + row / scale_block_.rows * scale_row_stride_ +
         col / scale_block_.cols * scale_col_stride_;
}

void Matrix::repack(Scratch& scratch, int64_t row, Range depth, std::byte* panel,
                    PrefetchShare prefetch) const {
  const FormatKernels& kernels = kernels_for(format);
  int64_t whole = 0;
  if (row + kPanelRows <= rows && (is_row_major() || is_column_major())) {
    whole = (std::min(depth.end, cols) - depth.begin) / kDepthUnit * kDepthUnit;
    const std::byte* source = address(row, depth.begin);
    if (is_row_major()) {
      kernels.repack_rows(source, row_stride, whole, panel, prefetch);
    } else {
      kernels.repack_columns(source, col_stride, whole, panel, prefetch);
    }
  }
  if (whole < depth.size()) {
    repack_edge(scratch, row, {depth.begin + whole, depth.end}, panel + panel_bytes(format, whole));
  }
}

/// Edges and odd strides go through a zero-padded, row-major copy.
void Matrix::repack_edge(Scratch& scratch, int64_t row, Range depth, std::byte* panel) const {
  const Format& traits = format_of(format);
  const int64_t row_bytes = panel_bytes(format, depth.size()) / kPanelRows;
  const int64_t blocks = (std::min(depth.end, cols) - depth.begin) / traits.block_values;
  Scratch::Frame frame(scratch);
  std::byte* copy = frame.take(row_bytes * kPanelRows);
  std::memset(copy, 0, row_bytes * kPanelRows);
  for (int64_t index = 0; index < std::min<int64_t>(kPanelRows, rows - row); ++index) {
    const std::byte* source = address(row + index, depth.begin);
    std::byte* target = copy + index * row_bytes;
    if (is_row_major()) {
      std::memcpy(target, source, blocks * traits.block_bytes);
      continue;
    }
    for (int64_t block = 0; block < blocks; ++block) {
      std::memcpy(target + block * traits.block_bytes, source + block * col_stride,
                  traits.block_bytes);
    }
  }
  kernels_for(format).repack_rows(copy, row_bytes, depth.size(), panel, {});
}

void Matrix::gather_scales(int64_t row, Range depth, float* out) const {
  const int64_t scale_bytes = format_of(scale_dtype_).block_bytes;
  const int64_t last_row = std::min(row + kPanelRows, rows) - 1;
  const int64_t scale_count = ceil_div(cols, scale_block_.cols);
  const int64_t per_transpose = 16 / scale_bytes;
  const bool shared = row / scale_block_.rows == last_row / scale_block_.rows;
  const bool transposable = scale_block_.rows == 1 && row + kPanelRows <= rows &&
                            scale_col_stride_ == scale_bytes && scale_count >= per_transpose;
  alignas(64) float held[16 * kPanelRows];
  Range held_scales;
  int64_t scale = depth.begin / scale_block_.cols;
  for (int64_t col = depth.begin; col < depth.end; col += kDepthUnit, out += kPanelRows) {
    if (col - scale * scale_block_.cols >= scale_block_.cols && col < cols) ++scale;
    if (scale >= held_scales.end) {
      const int64_t first = transposable ? std::min(scale, scale_count - per_transpose) : scale;
      const int64_t first_col = first * scale_block_.cols;
      held_scales = {first, first + (transposable ? per_transpose : 1)};
      if (transposable) {
        row_kernels().transpose_scales(scale_address(row, first_col), scale_row_stride_,
                                       scale_dtype_, held);
      } else if (shared) {
        std::fill_n(held, kPanelRows, read_scalar(scale_address(row, first_col), scale_dtype_));
      } else {
        for (int64_t index = 0; index < kPanelRows; ++index) {
          held[index] =
              read_scalar(scale_address(std::min(row + index, last_row), first_col), scale_dtype_);
        }
      }
    }
    std::memcpy(out, held + (scale - held_scales.begin) * kPanelRows, kPanelRows * sizeof(float));
  }
}

PanelPiece Matrix::piece(Scratch::Frame& frame, int64_t row, Range depth,
                         PrefetchShare prefetch) const {
  PanelPiece result{.blocks = address(row, depth.begin), .scales = nullptr, .depth = depth.size()};
  if (!packed) {
    std::byte* panel = frame.take(panel_bytes(format, depth.size()));
    repack(frame.scratch(), row, depth, panel, prefetch);
    result.blocks = panel;
  }
  if (format_of(format).kind == FormatKind::ScalesApart) {
    if (scales_ == nullptr)
      fail("{} weights need their scales; make them with from_blocks", dtype_name(format));
    auto* scales = frame.take<float>(depth.size() / kDepthUnit * kPanelRows);
    gather_scales(row, depth, scales);
    result.scales = scales;
  }
  return result;
}

PrefetchShare Matrix::locate(Range row_range, Range depth, PrefetchCursor& cursor) const {
  const int64_t row_count = std::min(row_range.end, rows) - row_range.begin;
  if (row_count <= 0 || depth.begin >= cols) return {};
  int64_t runs = row_count;
  int64_t stride = row_stride;
  int64_t run_bytes = panel_bytes(format, depth.size()) / kPanelRows;
  if (packed) {
    runs = ceil_div(row_count, kPanelRows);
    run_bytes *= kPanelRows;
  } else if (is_column_major()) {
    runs = depth.size();
    stride = col_stride;
    run_bytes = row_count * row_stride;
  } else if (!is_row_major()) {
    return {};
  }
  if (run_bytes == stride) {
    stride = run_bytes *= runs;
    runs = 1;
  } else if (!packed) {
    run_bytes += 63;  // an unaligned run touches one more line
  }
  const auto first = reinterpret_cast<uintptr_t>(address(row_range.begin, depth.begin));
  cursor = {
      .next = first, .run_end = first + run_bytes, .run_bytes = run_bytes, .run_stride = stride};
  return {&cursor, runs * run_bytes};
}

void Matrix::prefetch_scales(int64_t row, Range depth) const {
  if (scales_ == nullptr || row >= rows || scale_col_stride_ != format_of(scale_dtype_).block_bytes)
    return;
  const std::byte* first = scale_address(row, depth.begin);
  const int64_t bytes = scale_address(row, std::min(depth.end, cols) - 1) - first;
  const int64_t scale_rows = ceil_div(std::min<int64_t>(kPanelRows, rows - row), scale_block_.rows);
  for (int64_t index = 0; index < scale_rows; ++index) {
    for (int64_t byte = 0; byte <= bytes; byte += 64) {
      __builtin_prefetch(first + index * scale_row_stride_ + byte, 0, 2);
    }
  }
}

}  // namespace moemesh::cpu
