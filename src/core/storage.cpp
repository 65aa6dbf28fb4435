#include "moemesh/storage.h"

#include "core/check.h"
#include "core/formats.h"

namespace moemesh {

bool Storage::is_plain() const { return layout == Layout::Strided && moemesh::is_plain(dtype); }

int64_t Storage::cell_bytes() const {
  return is_packed() ? kPanelRows * panel_block_row_bytes(dtype, layout)
                     : format_of(dtype).block_bytes;
}

int64_t Storage::values_per_cell(int dim) const {
  if (dim == -1) return is_packed() ? panel_block_values(dtype) : format_of(dtype).block_values;
  if (dim == -2) return is_packed() ? kPanelRows : format_of(dtype).block_rows;
  return 1;
}

std::optional<DType> Storage::side_dtype(Side side) const {
  if (!scale_dtype || side == Side::Scales) return scale_dtype;
  const Format& format = format_of(dtype);
  if (side == Side::ZeroPoints && format.has_zero_points) return DType::Int8;
  if (side == Side::RowFactors && format.has_row_factors) return DType::Float32;
  if (side == Side::ColumnGroups && format.has_column_groups) return DType::Int32;
  return std::nullopt;
}

int64_t Storage::values_per_item(Side side, int dim) const {
  if (dim < -2) return 1;
  if (side == Side::RowFactors) return dim == -2 ? 1 : 0;
  if (side == Side::ColumnGroups) return dim == -1 ? 1 : 0;
  if (dim == -2) return scale_block.rows;
  return format_of(dtype).has_column_groups ? 0 : scale_block.cols;
}

Storage Storage::in(Layout other) const {
  Storage changed = *this;
  const bool has_layout = other != Layout::Fast || format_of(dtype).fast_bytes != 0;
  changed.layout = has_layout ? other : Layout::Packed;
  return changed;
}

void Storage::check(const Dims& shape) const {
  checked_numel(shape);
  const Format& format = format_of(dtype);
  if (format.block_values > 1 && (shape.empty() || shape.back() % format.block_values != 0)) {
    fail("{} stores blocks of {} values, so the last dim must be a multiple of that; got {}",
         format.name, format.block_values, shape_text(shape));
  }
  if (format.block_rows > 1 && (shape.size() < 2 || shape.end()[-2] % format.block_rows != 0 ||
                                shape.back() % format.block_rows != 0)) {
    fail("{} needs rows and columns in multiples of {}; got {}", format.name, format.block_rows,
         shape_text(shape));
  }
  if (layout == Layout::Fast && format.fast_bytes == 0) fail("{} has no fast layout", format.name);
  if (scale_dtype && (shape.size() < 2 || format.kind != FormatKind::ScalesApart)) {
    fail("{} {} takes no separate scales", format.name, shape_text(shape));
  }
  if (layout == Layout::Strided) return;
  if (shape.size() < 2 || !is_weight_format(dtype)) {
    fail("only weight matrices can be packed; got {} {}", format.name, shape_text(shape));
  }
  Dims padded = shape;
  for (const int dim : {-2, -1}) {
    padded.end()[dim] = round_up(padded.end()[dim], values_per_cell(dim));
  }
  checked_numel(padded);
}

int64_t Storage::cells_along(const Dims& shape, size_t dim) const {
  const int64_t values = values_per_cell(static_cast<int>(dim - shape.size()));
  return values == 1 ? shape[dim] : ceil_div(shape[dim], values);
}

Dims Storage::cells(const Dims& shape) const {
  Dims counts;
  for (size_t dim = 0; dim < shape.size(); ++dim) counts.push_back(cells_along(shape, dim));
  return counts;
}

Dims Storage::side_shape(Side side, const Dims& shape) const {
  const int64_t uncut = side == Side::Scales || side == Side::ZeroPoints ? scale_groups : 1;
  Dims counts = shape;
  for (const int dim : {-2, -1}) {
    const int64_t span = values_per_item(side, dim);
    counts.end()[dim] = span == 0 ? uncut : ceil_div(shape.end()[dim], span);
  }
  return counts;
}

int64_t Storage::value_bytes(const Dims& shape) const {
  return checked_numel(cells(shape)) * cell_bytes();
}

int64_t Storage::side_bytes(const Dims& shape) const {
  int64_t bytes = 0;
  for (const Side side : kSides) {
    if (const auto type = side_dtype(side))
      bytes += Storage{*type}.value_bytes(side_shape(side, shape));
  }
  return bytes;
}

}  // namespace moemesh
