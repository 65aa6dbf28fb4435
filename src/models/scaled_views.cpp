#include "models/scaled_views.h"

#include <numeric>

#include "core/formats.h"
#include "core/views.h"
#include "moemesh/weights.h"

namespace moemesh::io {
namespace {

bool is_scaled_bytes(const Tensor& weight) {
  return weight.dtype() == DType::FP8_E4M3 || weight.dtype() == DType::INT8_SCALED;
}

}  // namespace

Tensor as_bytes(const Tensor& weight) {
  return Tensor::view(weight.bytes(), weight.shape(), DType::UInt8, weight.byte_strides(),
                      weight.owner());
}

Tensor transpose_weight(const Tensor& weight) {
  if (!is_scaled_bytes(weight) || !weight.scales().defined()) return weight.swap_dims(1, 2);
  const Tensor codes = as_bytes(weight).swap_dims(1, 2);
  const auto [rows, columns] = weight.scale_block();
  return from_blocks(
      codes, weight.dtype(), codes.shape(),
      {.scales = weight.scales().swap_dims(1, 2), .block = ScaleBlock{columns, rows}});
}

Tensor with_row_cuts_at(const Tensor& weight, int64_t rows) {
  if (!is_scaled_bytes(weight) || !weight.scales().defined()) return weight;
  const ScaleBlock block = weight.scale_block();
  const int64_t finer = std::gcd(block.rows, rows);
  if (finer == block.rows) return weight;
  const Tensor& given = weight.scales();
  const Tensor scales =
      Tensor::empty({given.size(0), ceil_div(weight.size(1), finer), given.size(2)}, given.dtype());
  for (int64_t row = 0; row < scales.size(1); ++row) {
    scales.select(1, row).copy_from(given.select(1, row * finer / block.rows));
  }
  return without_scales(weight).with_scales(scales, {finer, block.cols});
}

}  // namespace moemesh::io
