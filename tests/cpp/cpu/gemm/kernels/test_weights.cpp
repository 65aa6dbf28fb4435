#include "cpu/gemm/kernels/test_weights.h"

#include <cmath>

#include "cpu/gemm/kernels/sets.h"
#include "cpu/gemm/kernels/tester.h"
#include "cpu/gemm/matrix.h"

namespace moemesh::cpu {

TestWeights::TestWeights(DType dtype, int64_t columns, const WeightRecipe& recipe)
    : format(dtype), depth(columns) {
  const Format& traits = format_of(format);
  const int per_unit = unit_scales(traits);
  Dice dice;
  const auto next_scale = [&](int row, bool last) {
    double scale = recipe.scale * dice.between(0.25, 1) * dice.sign();
    if (format == DType::MXFP4_HF) scale = std::ldexp(1, std::ilogb(scale));  // E8M0
    // As a file has them, and so that their product with a zero point is exact.
    if (traits.has_zero_points) scale = definition::kBFloat16.round(scale);
    // Its kernels halve the scale, which would cost the last bit of one that becomes subnormal.
    if (format == DType::NVFP4_HF && std::abs(scale) < 0x1p-125) {
      scale = definition::kBFloat16.round(scale);
    }
    return recipe.odd_scale != 0 && row == 5 && last ? recipe.odd_scale : scale;
  };

  row_bytes = depth / traits.block_values * traits.block_bytes;
  stored.resize(kPanelRows * row_bytes);
  for (uint8_t& byte : stored) {
    byte = recipe.fill ? *recipe.fill : dice.bits();
    // One random code in 128 would be NaN, and hide most rows.
    if (format == DType::FP8_E4M3 && !recipe.fill && byte % 128 == 127) --byte;
  }
  for (int64_t index = 0; index < depth / kDepthUnit * per_unit; ++index) {
    const bool is_zero_point = traits.has_zero_points && index % 2 == 1;
    for (int row = 0; row < kPanelRows; ++row) {
      const double scale = next_scale(row, index / per_unit + 1 == depth / kDepthUnit);
      scales_apart.push_back(static_cast<float>(is_zero_point ? dice.bits() % 16 : scale));
    }
  }
  for (int64_t column = 0; traits.has_column_groups && column < depth; ++column) {
    groups.push_back(static_cast<int32_t>(dice.bits() % (depth / kDepthUnit)));
  }
  const auto apart = [&](int row, int64_t column, int offset) -> double {
    if (per_unit == 0) return 1;
    const int64_t group = groups.empty() ? column / traits.scale_values : groups[column];
    return scales_apart[(traits.has_zero_points ? 2 * group + offset : group) * kPanelRows + row];
  };

  defined.resize(kPanelRows * depth);
  definition::Weight* next = defined.data();
  uint8_t* block = stored.data();
  for (int row = 0; row < kPanelRows; ++row) {
    for (int64_t first = 0; first < depth; first += traits.block_values) {
      definition::set_scales(format, block, next_scale(row, first + traits.block_values == depth));
      for (int index = 0; index < traits.block_values; ++index) {
        *next++ = definition::decode(format, block, index, apart(row, first + index, 0),
                                     apart(row, first + index, 1));
      }
      block += traits.block_bytes;
    }
  }
}

std::vector<uint8_t> TestWeights::rows_apart(int64_t gap) const {
  std::vector<uint8_t> rows(kPanelRows * (row_bytes + gap) - gap, Guarded::kFill);
  for (int row = 0; row < kPanelRows && depth > 0; ++row) {
    std::memcpy(&rows[row * (row_bytes + gap)], &stored[row * row_bytes], row_bytes);
  }
  return rows;
}

std::vector<std::byte> TestWeights::panel_from_rows(RepackFunction repack, int64_t gap,
                                                    Edge edge) const {
  const Guarded source(rows_apart(gap), edge);
  const Guarded out(kPanelRows * row_bytes, edge);
  repack(source.data(), row_bytes + gap, depth, out.data(), StrayPrefetch().share());
  return out.copy();
}

std::vector<std::byte> TestWeights::panel_from_columns(RepackFunction repack, int64_t gap,
                                                       Edge edge) const {
  const int64_t bytes = format_of(format).block_bytes;
  const int64_t stride = kPanelRows * bytes + gap;
  const int64_t cells = row_bytes / bytes;
  const Guarded source(depth == 0 ? 0 : cells * stride - gap, edge);
  for (int64_t index = 0; index < kPanelRows * cells; ++index) {
    std::memcpy(source.data() + index % cells * stride + index / cells * bytes,
                &stored[index * bytes], bytes);
  }
  const Guarded out(kPanelRows * row_bytes, edge);
  repack(source.data(), stride, depth, out.data(), StrayPrefetch().share());
  return out.copy();
}

std::vector<std::byte> TestWeights::panel(Layout layout) const {
  const auto index = static_cast<size_t>(format);
  if (layout == Layout::Fast)
    return fast_panel(kGenericKernels.fast[index].from_compact, Edge::Back);
  return panel_from_rows(kGenericKernels.formats[index].repack_rows, 0, Edge::Back);
}

std::vector<std::byte> TestWeights::fast_panel(WidenFunction from_compact, Edge edge) const {
  const Guarded out(panel_bytes(format, depth, Layout::Fast), edge);
  from_compact(GuardedPanel(*this, Layout::Packed, edge).piece(0, depth), out.data(),
               StrayPrefetch().share());
  return out.copy();
}

PanelPiece GuardedPanel::piece(int64_t first, int64_t depth) const {
  const Format& traits = format_of(format_);
  const int64_t units = traits.has_column_groups ? 0 : first / kDepthUnit;
  return {.blocks = blocks_.data() + panel_bytes(format_, first, layout_),
          .scales = scales_.data<float>() + units * unit_scales(traits) * kPanelRows,
          .depth = depth,
          .groups = traits.has_column_groups ? groups_.data<int32_t>() + first : nullptr};
}

}  // namespace moemesh::cpu
