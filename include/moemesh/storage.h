#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "moemesh/dims.h"
#include "moemesh/dtype.h"
#include "moemesh/export.h"
#include "moemesh/layout.h"

namespace moemesh {

/// The rows and columns of a weight that share one entry of its separate scales.
struct ScaleBlock {
  int64_t rows = 1;
  int64_t cols = 1;

  bool operator==(const ScaleBlock&) const = default;
};

/// The small tensors that some formats keep beside their codes. Each has the weight's leading dims.
enum class Side : uint8_t {
  Scales,        ///< one for each ScaleBlock
  ZeroPoints,    ///< int8, one for each scale; a value is (code - zero point) * scale
  RowFactors,    ///< float32 [rows, 1], which multiply the scales
  ColumnGroups,  ///< int32 [1, columns]: which of its row's scales each column has
};
inline constexpr std::array kSides = {Side::Scales, Side::ZeroPoints, Side::RowFactors,
                                      Side::ColumnGroups};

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
  /// The scales of a row, where ColumnGroups choose among them.
  int64_t scale_groups = 0;

  bool operator==(const Storage&) const = default;

  /// Whether this is an ordinary array of floats or integers.
  [[nodiscard]] bool is_plain() const;
  [[nodiscard]] bool is_packed() const { return layout != Layout::Strided; }
  [[nodiscard]] int64_t cell_bytes() const;
  [[nodiscard]] int64_t values_per_cell(int dim) const;
  /// None for a side that these values lack.
  [[nodiscard]] std::optional<DType> side_dtype(Side side) const;
  /// 0 where every cut of the dim keeps all that the side has along it.
  [[nodiscard]] int64_t values_per_item(Side side, int dim) const;

  /// Throws unless values of this shape can be stored so.
  void check(const Dims& shape) const;
  /// How many cells one dim of `shape` has. This dim counts from the front.
  [[nodiscard]] int64_t cells_along(const Dims& shape, size_t dim) const;
  [[nodiscard]] Dims cells(const Dims& shape) const;
  [[nodiscard]] Dims side_shape(Side side, const Dims& shape) const;
  /// Without the sides.
  [[nodiscard]] int64_t value_bytes(const Dims& shape) const;
  [[nodiscard]] int64_t side_bytes(const Dims& shape) const;

  /// The same in another layout. A format that has no fast one is packed instead.
  [[nodiscard]] Storage in(Layout other) const;
};

}  // namespace moemesh
