#include "moemesh/storage.h"

#include "core/check.h"
#include "core/formats.h"

namespace moemesh {

bool Storage::is_plain() const { return layout == Layout::Strided && moemesh::is_plain(dtype); }

int64_t Storage::cell_bytes() const {
  return layout == Layout::Packed ? kPanelRows * panel_block_row_bytes(dtype)
                                  : format_of(dtype).block_bytes;
}

int64_t Storage::values_per_cell(int dim) const {
  const bool packed = layout == Layout::Packed;
  if (dim == -1) return packed ? panel_block_values(dtype) : format_of(dtype).block_values;
  return packed && dim == -2 ? kPanelRows : 1;
}

int64_t Storage::values_per_scale(int dim) const {
  if (dim == -1) return scale_block.cols;
  return dim == -2 ? scale_block.rows : 1;
}

void Storage::check(const Dims& shape) const {
  checked_numel(shape);
  const Format& format = format_of(dtype);
  if (format.block_values > 1 && (shape.empty() || shape.back() % format.block_values != 0)) {
    fail("{} stores blocks of {} values, so the last dim must be a multiple of that; got {}",
         format.name, format.block_values, shape_text(shape));
  }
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

Dims Storage::scales_shape(const Dims& shape) const {
  Dims counts = shape;
  for (const int dim : {-2, -1})
    counts.end()[dim] = ceil_div(shape.end()[dim], values_per_scale(dim));
  return counts;
}

int64_t Storage::value_bytes(const Dims& shape) const {
  return checked_numel(cells(shape)) * cell_bytes();
}

int64_t Storage::scale_bytes(const Dims& shape) const {
  return scale_dtype ? Storage{*scale_dtype}.value_bytes(scales_shape(shape)) : 0;
}

}  // namespace moemesh
