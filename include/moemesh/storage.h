#pragma once

#include <cstdint>
#include <optional>

#include "moemesh/dims.h"
#include "moemesh/dtype.h"
#include "moemesh/export.h"

namespace moemesh {

/// Strided data is as the caller or the file holds it; packed data comes from pack().
enum class Layout : uint8_t { Strided, Packed };

/// The rows and columns of a weight that share one entry of its separate scales.
struct ScaleBlock {
  int64_t rows = 1;
  int64_t cols = 1;

  bool operator==(const ScaleBlock&) const = default;
};

/// How values are stored, whatever their shape and wherever they lie.
///
/// Memory is a grid of cells, and a stride leads from one cell to the next. A cell is one number,
/// one block of a quantised row, or one block of a packed panel of rows. Dims count from the end
/// here: -1 is the columns and -2 the rows.
struct MOEMESH_API Storage {
  DType dtype = DType::Float32;
  Layout layout = Layout::Strided;
  /// For a format whose scales lie in a tensor of their own.
  std::optional<DType> scale_dtype = {};
  ScaleBlock scale_block = {};

  bool operator==(const Storage&) const = default;

  /// Whether this is an ordinary array of floats or integers.
  [[nodiscard]] bool is_plain() const;
  [[nodiscard]] int64_t cell_bytes() const;
  [[nodiscard]] int64_t values_per_cell(int dim) const;
  [[nodiscard]] int64_t values_per_scale(int dim) const;

  /// Throws unless values of this shape can be stored so.
  void check(const Dims& shape) const;
  /// How many cells one dim of `shape` has. This dim counts from the front.
  [[nodiscard]] int64_t cells_along(const Dims& shape, size_t dim) const;
  [[nodiscard]] Dims cells(const Dims& shape) const;
  [[nodiscard]] Dims scales_shape(const Dims& shape) const;
  /// Without the separate scales.
  [[nodiscard]] int64_t value_bytes(const Dims& shape) const;
  [[nodiscard]] int64_t scale_bytes(const Dims& shape) const;

  [[nodiscard]] Storage in(Layout other) const { return {dtype, other, scale_dtype, scale_block}; }
};

}  // namespace moemesh
