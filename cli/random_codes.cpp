#include "random_codes.h"

#include <moemesh/weights.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <span>

namespace moemesh::cli {
namespace {

constexpr int64_t kCandidates = 1 << 12;

/// Cells of random bytes, one in each row. Random scales span many powers of two, so of blocks that
/// hold their own, only those of middling size are kept.
Tensor usable_cells(const Storage& storage, std::mt19937_64& random) {
  Tensor cells = Tensor::empty({kCandidates, storage.cell_bytes()}, DType::UInt8);
  std::generate_n(cells.data<uint8_t>(), cells.numel(),
                  [&] { return static_cast<uint8_t>(random()); });
  if (storage.scale_dtype) return cells;

  const Tensor values =
      dequantize(from_blocks(cells, storage.dtype, {kCandidates, storage.values_per_cell(-1)}));
  std::multimap<float, int64_t> by_size;
  for (int64_t row = 0; row < kCandidates; ++row) {
    const float size = root_mean_square(values.select(0, row));
    if (std::isfinite(size)) by_size.emplace(size, row);
  }
  Tensor kept = Tensor::empty({kCandidates / 16, storage.cell_bytes()}, DType::UInt8);
  auto middling = std::next(by_size.begin(), kCandidates / 3);
  std::vector<int64_t> rows(kept.size(0));
  std::ranges::generate(rows, [&] { return (middling++)->second; });
  std::ranges::sort(rows);
  for (int64_t row = 0; row < kept.size(0); ++row)
    kept.select(0, row).copy_from(cells.select(0, rows[row]));
  return kept;
}

template <class Value>
void fill(const Tensor& side, Value value, DType dtype) {
  if (side.defined()) side.copy_from(Tensor::view(&value, {}, dtype).broadcast_to(side.shape()));
}

void fill_sides(const Tensor& weight, std::mt19937_64& random) {
  const Tensor& scales = weight.scales();
  constexpr int kOneInE4m3 = 0x38;
  if (scales.dtype() == DType::F8_E4M3) {
    std::memset(scales.bytes(), kOneInE4m3, scales.nbytes());
  } else {
    fill(scales, 1.0F, DType::Float32);
  }
  fill(weight.side(Side::ZeroPoints), int8_t{8}, DType::Int8);
  fill(weight.side(Side::RowFactors), 1.0F, DType::Float32);
  if (const Tensor& groups = weight.side(Side::ColumnGroups); groups.defined()) {
    std::generate_n(groups.data<int32_t>(), groups.numel(),
                    [&] { return static_cast<int32_t>(random() % scales.size(-1)); });
  }
}

}  // namespace

float root_mean_square(const Tensor& values) {
  double squares = 0;
  for (const double value : std::span(values.data<float>(), values.numel()))
    squares += value * value;
  return static_cast<float>(std::sqrt(squares / static_cast<double>(values.numel())));
}

Tensor random_codes(const Shape& shape, DType format, std::mt19937_64& random) {
  const Storage storage = usual_storage(format);
  Tensor weight = Tensor::empty(shape, storage);
  const Tensor cells = usable_cells(storage, random);
  const int64_t total = storage.value_bytes(shape);
  for (int64_t done = 0; done < total;) {
    const int64_t first = static_cast<int64_t>(random() % cells.size(0)) * storage.cell_bytes();
    const int64_t count = std::min(cells.nbytes() - first, total - done);
    std::memcpy(weight.bytes() + done, cells.bytes() + first, count);
    done += count;
  }
  fill_sides(weight, random);
  return weight;
}

}  // namespace moemesh::cli
