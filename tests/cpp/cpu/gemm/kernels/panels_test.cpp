// repack_rows, repack_columns, from_compact and to_float.
#include <cmath>

#include "cpu/gemm/kernels/test_weights.h"
#include "cpu/gemm/kernels/tester.h"

namespace moemesh::cpu {
namespace {

void check_panel(const FormatKernels& kernels, const FormatKernels& fast,
                 const TestWeights& weights) {
  std::vector<float> expected(weights.defined.size());
  for (size_t index = 0; index < expected.size(); ++index) {
    expected[index % weights.depth * kPanelRows + index / weights.depth] =
        static_cast<float>(weights.defined[index].value());
  }
  const std::vector<std::byte> panel = weights.panel();
  for (const Edge edge : {Edge::Front, Edge::Back}) {
    for (const int64_t gap : {0, 3}) {
      EXPECT_TRUE(weights.panel_from_rows(kernels.repack_rows, gap, edge) == panel);
      if (kernels.repack_columns == nullptr) continue;
      EXPECT_TRUE(weights.panel_from_columns(kernels.repack_columns, gap, edge) == panel);
    }
    const auto check_values = [&](WidenFunction to_float, Layout layout) {
      const GuardedPanel guarded(weights, layout, edge);
      const Guarded out(4 * weights.depth * kPanelRows, edge);
      to_float(guarded.piece(0, weights.depth), out.data(), StrayPrefetch().share());
      EXPECT_TRUE(same_values(out.copy<float>(), expected, true));
    };
    check_values(kernels.to_float, Layout::Packed);
    if (fast.from_compact == nullptr) continue;
    EXPECT_TRUE(weights.fast_panel(fast.from_compact, edge) == weights.panel(Layout::Fast));
    check_values(fast.to_float, Layout::Fast);
  }
}

TEST_P(Kernels, PanelsHoldTheValuesThatTheirFormatDefines) {
  for (const Format& format : kFormats) {
    const FormatKernels& kernels = kernels_of(format.dtype);
    if (kernels.to_float == nullptr) continue;
    const FormatKernels& fast = kernels_of(format.dtype, Layout::Fast);
    const int block = panel_block_values(format.dtype);
    // Short rows end at each quarter of the widest vector.
    for (int64_t blocks = 0; blocks <= (block == kDepthUnit ? 5 : 2); ++blocks) {
      SCOPED_TRACE(testing::Message() << format.name << ", " << blocks << " blocks");
      check_panel(kernels, fast, TestWeights(format.dtype, blocks * block, {}));
    }
    const WeightRecipe extremes[] = {
        {.scale = 65504, .fill = 0xff, .odd_scale = NAN},
        {.scale = 0x1p-20, .fill = 0x80, .odd_scale = INFINITY},
        {.scale = 0x1p-125, .odd_scale = 0x1p100},
    };
    for (const WeightRecipe& recipe : extremes) {
      SCOPED_TRACE(testing::Message() << format.name << ", scales of " << recipe.scale);
      check_panel(kernels, fast, TestWeights(format.dtype, block, recipe));
    }
  }
}

}  // namespace
}  // namespace moemesh::cpu
