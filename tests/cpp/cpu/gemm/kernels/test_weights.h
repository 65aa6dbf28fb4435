#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cpu/gemm/kernels/contract.h"
#include "cpu/gemm/kernels/definitions.h"
#include "cpu/gemm/kernels/guarded.h"

namespace moemesh::cpu {

struct WeightRecipe {
  double scale = 1;                            ///< scales lie between a quarter of this and this
  std::optional<uint8_t> fill = std::nullopt;  ///< every byte that is no scale; else random
  double odd_scale = 0;                        ///< if not 0, the last scale of row 5
};

/// The rows of one panel, as a checkpoint stores them and as their format defines them.
struct TestWeights {
  TestWeights(DType dtype, int64_t columns, const WeightRecipe& recipe);

  /// The stored rows, with `gap` bytes between each two.
  [[nodiscard]] std::vector<uint8_t> rows_apart(int64_t gap) const;
  [[nodiscard]] std::vector<std::byte> panel_from_rows(RepackFunction repack, int64_t gap,
                                                       Edge edge) const;
  [[nodiscard]] std::vector<std::byte> panel_from_columns(RepackFunction repack, int64_t gap,
                                                          Edge edge) const;
  /// The panel as the portable kernels make it; every other set must agree with them.
  [[nodiscard]] std::vector<std::byte> panel(Layout layout = Layout::Packed) const;
  [[nodiscard]] std::vector<std::byte> fast_panel(WidenFunction from_compact, Edge edge) const;

  DType format;
  int64_t depth;
  int64_t row_bytes;
  std::vector<uint8_t> stored;              ///< [kPanelRows][row_bytes]
  std::vector<float> scales_apart;          ///< as in a PanelPiece, or none
  std::vector<int32_t> groups;              ///< [depth], or none
  std::vector<definition::Weight> defined;  ///< [kPanelRows][depth]
};

/// A panel and its scales between guard pages.
class GuardedPanel {
 public:
  GuardedPanel(const TestWeights& weights, Layout layout, Edge edge)
      : format_(weights.format),
        layout_(layout),
        blocks_(weights.panel(layout), edge),
        scales_(weights.scales_apart, edge),
        groups_(weights.groups, edge) {}

  [[nodiscard]] PanelPiece piece(int64_t first, int64_t depth) const;

 private:
  DType format_;
  Layout layout_;
  Guarded blocks_;
  Guarded scales_;
  Guarded groups_;
};

}  // namespace moemesh::cpu
