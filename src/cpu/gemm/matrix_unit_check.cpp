#include "cpu/gemm/matrix_unit_check.h"

#include <algorithm>
#include <random>
#include <set>
#include <vector>

#include "cpu/gemm/token_tiles.h"

namespace moemesh::cpu {
namespace {

constexpr int kCheckedDepth = 4 * kDepthUnit;

/// Their products and sums are exact in any order, and they are finite in any reading of the bits.
std::vector<float> small_integers(int64_t count) {
  std::minstd_rand random(count);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 255) - 127;
  return values;
}

bool products_agree(const GemmKernel& kernel, const RowKernels& rows) {
  const bool is_widened = kernel.widen != nullptr;
  const int64_t unit_bytes = is_widened ? kernel.widened_unit_bytes : 2 * kDepthUnit * kPanelRows;
  std::vector<std::byte> weights(kCheckedDepth / kDepthUnit * unit_bytes);
  const int64_t halves = std::ssize(weights) / 2;
  rows.to_bfloat16(small_integers(halves).data(), halves, weights.data());
  const int64_t stride = prepared_bytes(kernel.input, kCheckedDepth);
  std::vector<std::byte> tokens(kMatrixTokens * stride);
  constexpr int kValues = kMatrixTokens * kCheckedDepth;
  kernel.input.prepare(small_integers(kValues).data(), kValues, tokens.data());

  std::vector<float> expected(int64_t{kMatrixTokens} * kPanelRows);
  std::vector<float> actual(expected.size());
  const std::byte* row = nullptr;
  Tile tile{{weights.data(), nullptr, kCheckedDepth}, &row, 0, nullptr, kPanelRows, false, {}};
  for (int token = kMatrixTokens - 1; token >= 0; --token) {
    row = &tokens[token * stride];
    tile.out = &expected[int64_t{token} * kPanelRows];
    (is_widened ? kernel.widened : kernel.direct).by_tokens[0](tile);
  }
  tile.out = actual.data();
  const MatrixUnitLease lease(kernel.matrix.unit);
  kernel.matrix.run(tile, kMatrixTokens, stride);
  return actual == expected;
}

std::vector<float> attend(const SequenceKernels& set, const RowTileKernels& kernels, int size) {
  constexpr int kCells = kBlockCells - kMostLanes;
  constexpr int kMostValues = kBlockCells * kCheckedDepth;
  std::vector<std::vector<float>> arrays;
  const auto floats = [&](float factor = 0) {
    std::vector<float>& values = arrays.emplace_back(small_integers(kMostValues));
    for (float& value : values) value *= factor;
    std::rotate(values.begin(), values.begin() + std::ssize(arrays), values.end());
    return values.data();
  };
  const auto pairs = [&] { return reinterpret_cast<uint32_t*>(floats()); };
  const CellBlock block{size,     size,     size,    floats(0x1p-7F), floats(1), floats(),
                        floats(), floats(), pairs(), pairs(),         floats(),  floats()};
  const TileWork work{kCells - 8, nullptr, 0, true, true, floats(), pairs(), {}, {}};
  const RowTile tile{floats(0x1p-8F), pairs(), floats(), floats(), floats(), floats()};
  set.measure(block, kCells);
  set.round_keys(block, kCells);
  set.round_values(block, kCells);
  kernels.round_queries(tile, size);
  const MatrixUnitLease lease(kernels.unit);
  kernels.add_block(tile, block, work);
  return arrays.back();
}

}  // namespace

bool matrix_unit_agrees(const AllKernels& with, const AllKernels& without) {
  std::set<decltype(MatrixTiles::run)> checked = {nullptr};
  for (const auto* formats : {&with.products.formats, &with.products.fast}) {
    for (const FormatKernels& format : *formats) {
      for (const GemmKernel* kernel : {&format.int8, &format.bfloat16}) {
        const bool is_new = checked.insert(kernel->matrix.run).second;
        if (is_new && !products_agree(*kernel, *without.products.rows)) return false;
      }
    }
  }
  const auto attends_alike = [&](RowTileKernels SequenceKernels::*tiles, int size) {
    return attend(with.sequence, with.sequence.*tiles, size) ==
           attend(without.sequence, without.sequence.*tiles, size);
  };
  return attends_alike(&SequenceKernels::wide, kCheckedDepth) &&
         attends_alike(&SequenceKernels::narrow, kCheckedDepth - kDepthUnit);
}

}  // namespace moemesh::cpu
