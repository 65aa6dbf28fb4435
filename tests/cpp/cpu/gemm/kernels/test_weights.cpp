#include "cpu/gemm/kernels/test_weights.h"

#include <cmath>

#include "cpu/gemm/kernels/sets.h"
#include "cpu/gemm/kernels/tester.h"

namespace moemesh::cpu {

TestWeights::TestWeights(DType dtype, int64_t columns, const WeightRecipe& recipe)
    : format(dtype), depth(columns) {
  const Format& traits = format_of(format);
  const bool apart = traits.kind == FormatKind::ScalesApart;
  Dice dice;
  const auto next_scale = [&](int row, bool last) {
    double scale = recipe.scale * dice.between(0.25, 1) * dice.sign();
    if (format == DType::MXFP4_HF) scale = std::ldexp(1, std::ilogb(scale));  // E8M0
    return recipe.odd_scale != 0 && row == 5 && last ? recipe.odd_scale : scale;
  };

  row_bytes = depth / traits.block_values * traits.block_bytes;
  stored.resize(kPanelRows * row_bytes);
  for (uint8_t& byte : stored) {
    byte = recipe.fill ? *recipe.fill : dice.bits();
    // One random code in 128 would be NaN, and hide most rows.
    if (format == DType::FP8_E4M3 && !recipe.fill && byte % 128 == 127) --byte;
  }
  for (int64_t unit = 0; apart && unit < depth / kDepthUnit; ++unit) {
    for (int row = 0; row < kPanelRows; ++row) {
      scales_apart.push_back(static_cast<float>(next_scale(row, unit + 1 == depth / kDepthUnit)));
    }
  }

  defined.resize(kPanelRows * depth);
  definition::Weight* next = defined.data();
  uint8_t* block = stored.data();
  for (int row = 0; row < kPanelRows; ++row) {
    for (int64_t first = 0; first < depth; first += traits.block_values) {
      definition::set_scales(format, block, next_scale(row, first + traits.block_values == depth));
      const double scale = apart ? scales_apart[first / kDepthUnit * kPanelRows + row] : 1;
      for (int index = 0; index < traits.block_values; ++index) {
        *next++ = definition::decode(format, block, index, scale);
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
  const Guarded source(depth == 0 ? 0 : depth * stride - gap, edge);
  for (int64_t index = 0; index < kPanelRows * depth; ++index) {
    std::memcpy(source.data() + index % depth * stride + index / depth * bytes,
                &stored[index * bytes], bytes);
  }
  const Guarded out(kPanelRows * row_bytes, edge);
  repack(source.data(), stride, depth, out.data(), StrayPrefetch().share());
  return out.copy();
}

std::vector<std::byte> TestWeights::panel() const {
  return panel_from_rows(kGenericKernels.formats[static_cast<size_t>(format)].repack_rows, 0,
                         Edge::Back);
}

PanelPiece GuardedPanel::piece(int64_t first, int64_t depth) const {
  const Format& traits = format_of(format_);
  const bool apart = traits.kind == FormatKind::ScalesApart;
  return {.blocks = blocks_.data() + first / traits.block_values * traits.block_bytes * kPanelRows,
          .scales = apart ? scales_.data<float>() + first / kDepthUnit * kPanelRows : nullptr,
          .depth = depth};
}

}  // namespace moemesh::cpu
