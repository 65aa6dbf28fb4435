#include "cpu/gemm/matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "cpu/gemm/awq_words.h"
#include "cpu/gemm/float_rows.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {

Matrix::Matrix(const Tensor& weight, std::span<const int64_t> index)
    : format(weight.dtype()),
      layout(weight.layout()),
      packed(weight.storage().is_packed()),
      rows(weight.size(-2)),
      cols(weight.size(-1)),
      block_shift_(std::countr_zero(static_cast<unsigned>(panel_block_values(format)))),
      block_row_bytes_(panel_block_row_bytes(format, layout)) {
  const Tensor& source = weight.is_list() ? weight.parts()[index[0]] : weight;
  if (weight.is_list()) index = index.subspan(1);
  const auto offset_in = [index](const Tensor& tensor) {
    return std::inner_product(index.begin(), index.end(), tensor.byte_strides().begin(),
                              int64_t{0});
  };
  data = source.bytes() + offset_in(source);
  row_stride = source.byte_strides().end()[-2];
  col_stride = source.byte_strides().back();
  if (!source.storage().scale_dtype) return;
  sides_of_ = &source;
  for (const Side side : kSides) {
    if (!source.side(side).defined()) continue;
    side_offsets_[static_cast<size_t>(side)] = offset_in(source.side(side));
  }
}

Matrix Matrix::transposed() const {
  Matrix result = *this;
  std::swap(result.rows, result.cols);
  if (packed || !is_float(format)) {
    result.turned = !turned;
  } else {
    std::swap(result.row_stride, result.col_stride);
  }
  return result;
}

SideGrid Matrix::grid(Side side) const {
  const Tensor& items = sides_of_->side(side);
  const auto span = [&](int dim) {
    return std::max<int64_t>(sides_of_->storage().values_per_item(side, dim), 1);
  };
  return {.data = items.bytes() + side_offsets_[static_cast<size_t>(side)],
          .dtype = items.dtype(),
          .block = {span(-2), span(-1)},
          .items_per_row = items.size(-1),
          .row_stride = items.byte_strides().end()[-2],
          .col_stride = items.byte_strides().back()};
}

const std::byte* Matrix::address(int64_t row, int64_t col) const {
  if (packed) return data + row / kPanelRows * row_stride + (col >> block_shift_) * col_stride;
  const Format& traits = format_of(format);
  return data + (traits.block_rows == 1 ? row : row / traits.block_rows) * row_stride +
         col / traits.block_values * col_stride;
}

void Matrix::repack(Scratch& scratch, int64_t row, Range depth, std::byte* panel,
                    PrefetchShare prefetch) const {
  if (format == DType::INT4_AWQ) return repack_awq(row, depth, panel);
  const FormatKernels& kernels = kernels_for(format);
  const bool by_columns = is_column_major() && kernels.repack_columns != nullptr;
  int64_t whole = 0;
  if (row + kPanelRows <= rows && (is_row_major() || by_columns)) {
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

void Matrix::repack_awq(int64_t row, Range depth, std::byte* panel) const {
  using FourWords = uint32_t __attribute__((vector_size(16)));
  const int64_t eights = std::min<int64_t>(kPanelRows, rows - row) / 8;
  for (int64_t col = depth.begin; col < depth.end; col += 8, panel += 4 * kPanelRows) {
    FourWords words[8] = {};
    const std::byte* source = col < cols ? address(row, col) : nullptr;
    for (int index = 0; source != nullptr && index < 8; ++index) {
      if (eights == 4 && row_stride == 4) {
        std::memcpy(&words[index], source + index * col_stride, sizeof(FourWords));
        continue;
      }
      uint32_t apart[4] = {};
      for (int64_t eight = 0; eight < eights; ++eight) {
        std::memcpy(&apart[eight], source + index * col_stride + eight * row_stride, 4);
      }
      std::memcpy(&words[index], apart, sizeof apart);
    }
    transpose_nibbles(words);
    for (int64_t index = 0; index < kPanelRows; ++index) {
      const uint32_t word = words[kAwqNibbleOfRow[index % 8]][index / 8];
      std::memcpy(panel + 4 * index, &word, sizeof word);
    }
  }
}

void Matrix::gather_sides(Scratch::Frame& frame, int64_t row, Range depth,
                          PanelPiece& piece) const {
  const Format& traits = format_of(format);
  const int64_t unit_floats = unit_scales(format_of(traits.kernels)) * kPanelRows;
  const bool has_sides = traits.kind == FormatKind::ScalesApart;
  if (has_sides && sides_of_ == nullptr) {
    fail("{} weights need their scales; make them with from_blocks", traits.name);
  }
  const int64_t groups = has_sides ? sides_of_->storage().scale_groups : 0;
  const int64_t floats = (groups > 0 ? groups : depth.size() / kDepthUnit) * unit_floats;
  auto* scales = frame.take<float>(floats);
  piece.scales = scales;
  if (!has_sides) {
    std::fill_n(scales, floats, 1.0F);
    return;
  }
  const Range panel{row, std::min(row + kPanelRows, rows)};
  const Range columns = groups > 0 ? Range{0, groups} : depth;
  const int64_t out_step = traits.has_zero_points ? unit_floats : kPanelRows;
  grid(Side::Scales).gather(panel, columns, traits.scale_values, scales, out_step);
  if (traits.has_zero_points) {
    grid(Side::ZeroPoints)
        .gather(panel, columns, traits.scale_values, scales + kPanelRows, out_step);
  }
  if (traits.has_row_factors) {
    float factors[kPanelRows];
    grid(Side::RowFactors).gather(panel, {0, 1}, 1, factors, 0);
    for (float* each = scales; each != scales + floats; each += kPanelRows) {
      for (int index = 0; index < kPanelRows; ++index) each[index] *= factors[index];
    }
  }
  if (!traits.has_column_groups) return;
  const SideGrid chosen = grid(Side::ColumnGroups);
  auto* column_groups = frame.take<int32_t>(depth.size());
  for (int64_t col = depth.begin; col < depth.end; ++col) {
    int32_t group = 0;
    if (col < cols) std::memcpy(&group, chosen.address(0, col), sizeof group);
    if (group < 0 || group >= groups) fail("column {} has group {} of {}", col, group, groups);
    column_groups[col - depth.begin] = group;
  }
  piece.groups = column_groups;
}

PanelPiece Matrix::piece(Scratch::Frame& frame, int64_t row, Range depth,
                         PrefetchShare prefetch) const {
  PanelPiece result{.blocks = address(row, depth.begin), .scales = nullptr, .depth = depth.size()};
  if (!packed) {
    std::byte* panel = frame.take(panel_bytes(format, depth.size()));
    repack(frame.scratch(), row, depth, panel, prefetch);
    result.blocks = panel;
  }
  if (unit_scales(format_of(format_of(format).kernels)) > 0)
    gather_sides(frame, row, depth, result);
  return result;
}

PrefetchShare Matrix::locate(Range row_range, Range depth, PrefetchCursor& cursor) const {
  const int64_t row_count = std::min(row_range.end, rows) - row_range.begin;
  if (row_count <= 0 || depth.begin >= cols) return {};
  int64_t runs = row_count;
  int64_t stride = row_stride;
  int64_t run_bytes = (depth.size() >> block_shift_) * block_row_bytes_;
  if (packed) {
    runs = ceil_div(row_count, kPanelRows);
    run_bytes *= kPanelRows;
  } else if (is_column_major()) {
    runs = depth.size() / format_of(format).block_values;
    stride = col_stride;
    run_bytes = row_count / format_of(format).block_rows * row_stride;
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

std::span<const std::byte> Matrix::first_run(Range row_range) const {
  PrefetchCursor cursor;
  if (turned || locate(row_range, {0, padded(cols)}, cursor).bytes == 0) return {};
  const int64_t slack = packed ? 0 : std::min<int64_t>(cursor.run_bytes, 128);  // see locate()
  return {address(row_range.begin, 0), static_cast<size_t>(cursor.run_bytes - slack)};
}

PrefetchShare side_by_side(PrefetchShare region) {
  if (region.bytes == 0) return region;
  PrefetchCursor& cursor = *region.cursor;
  if (region.bytes == cursor.run_bytes) {
    cursor.stream_stride = ceil_div(region.bytes, kStreams);
    return {&cursor, cursor.stream_stride};
  }
  const int64_t runs = ceil_div(region.bytes, kStreams * cursor.run_bytes);
  cursor.stream_stride = runs * cursor.run_stride;
  return {&cursor, runs * cursor.run_bytes};
}

void Matrix::prefetch_scales(int64_t row, Range depth) const {
  if (sides_of_ == nullptr || row >= rows) return;
  for (const Side side : {Side::Scales, Side::ZeroPoints}) {
    if (!sides_of_->side(side).defined()) continue;
    grid(side).prefetch({row, std::min(row + kPanelRows, rows)}, depth);
  }
}

}  // namespace moemesh::cpu
