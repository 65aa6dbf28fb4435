// Views of weights as checkpoints store them.
#include "moemesh/weights.h"

#include <algorithm>
#include <bit>
#include <span>

#include "core/check.h"
#include "core/formats.h"
#include "core/given_sides.h"
#include "core/views.h"

namespace moemesh {
namespace {

/// What one of `count` scales covers along a dim of `size`. A ragged last block hides the answer,
/// and then the power of two that checkpoints use is taken. Where both fit, neither is guessed.
int64_t infer_scale_span(int64_t size, int64_t count) {
  if (size == 0 || count == 0) return 1;
  const int64_t even = ceil_div(size, count);
  const auto ragged = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
  if (size % count != 0) return ragged;
  if (count > 1 && ragged != even && ceil_div(size, ragged) == count) {
    fail("from_blocks: {} scales along a dim of {} may cover {} or {} values each; give the block",
         count, size, even, ragged);
  }
  return even;
}

Tensor view_codes(const Tensor& raw, DType format, const Dims& shape) {
  if (!raw.defined() || raw.is_list() || raw.is_distributed() || raw.device() != Device{} ||
      raw.layout() != Layout::Strided || format_of(raw.dtype()).block_values != 1) {
    fail("from_blocks: raw must be one array of bytes on the CPU; got {}", describe(raw));
  }
  Tensor codes = Tensor::view(raw.bytes(), shape, format, {}, raw.owner());
  const int64_t raw_bytes = raw.numel() * format_of(raw.dtype()).block_bytes;
  if (raw_bytes != codes.nbytes()) {
    fail("from_blocks: {} takes {} bytes; raw has {}", describe(codes), codes.nbytes(), raw_bytes);
  }
  // Where an item of raw is a cell, as GPTQ's and AWQ's words are, any strides will do.
  const Storage& storage = codes.storage();
  if (raw.shape() == storage.cells(codes.shape()) &&
      raw.storage().cell_bytes() == storage.cell_bytes()) {
    return Tensor::view(raw.bytes(), codes.shape(), format, raw.byte_strides(), raw.owner());
  }
  if (raw.is_contiguous()) return codes;

  // Rows may lie apart, as in one half of a fused tensor, if each is whole.
  const int outer = codes.ndim() - 1;
  bool whole_rows = outer >= 0 && raw.ndim() > outer &&
                    std::equal(codes.shape().begin(), codes.shape().end() - 1, raw.shape().begin());
  Tensor row = raw;
  for (int dim = 0; whole_rows && dim < outer; ++dim) row = row.select(0, 0);
  if (!whole_rows || !row.is_contiguous()) {
    fail("from_blocks: each row of raw must be contiguous; got {} with byte strides {}",
         describe(raw), shape_text(raw.byte_strides()));
  }
  Dims strides = codes.byte_strides();
  std::copy_n(raw.byte_strides().begin(), outer, strides.begin());
  return Tensor::view(raw.bytes(), codes.shape(), format, strides, raw.owner());
}

/// A checked copy, as `dtype`, of integers that must lie below `end`.
Tensor small_integers(const char* name, const Tensor& given, int64_t end, DType dtype) {
  if (!given.defined()) return {};
  if (!given.storage().is_plain() || is_float(given.dtype()) || given.dtype() == DType::Float64) {
    fail("from_blocks: {} must be integers; got {}", name, describe(given));
  }
  const Tensor wide = given.to(DType::Int64).clone();
  for (const int64_t value : std::span(wide.data<int64_t>(), wide.numel())) {
    if (value < 0 || value >= end) {
      fail("from_blocks: {} must be from 0 to {}; got {}", name, end - 1, value);
    }
  }
  return wide.to(dtype);
}

Tensor::Sides sides_for(const Tensor& codes, const FromBlocksOptions& options) {
  const Format& format = format_of(codes.dtype());
  Tensor scales = options.scales;
  Tensor factors = options.global_scale;
  if (format.has_row_factors) {
    if (scales.storage().cell_bytes() == 1) {
      scales = Tensor::view(scales.bytes(), scales.shape(), DType::F8_E4M3, scales.byte_strides(),
                            scales.owner(), scales.device());
    }
    static constexpr float kOne = 1;
    factors =
        factors.defined() ? factors.to(DType::Float32) : Tensor::view(&kOne, {}, DType::Float32);
    while (factors.ndim() < codes.ndim()) factors = factors.unsqueeze(factors.ndim());
    factors = factors.broadcast_to(codes.storage().side_shape(Side::RowFactors, codes.shape()));
  }
  Tensor groups = small_integers("groups", options.groups, scales.size(-1), DType::Int32);
  if (groups.ndim() > 0 && groups.ndim() < codes.ndim()) groups = groups.unsqueeze(-2);
  return {scales, small_integers("zero_points", options.zero_points, 16, DType::Int8), factors,
          groups};
}

}  // namespace

Tensor from_blocks(const Tensor& raw, DType format, const Dims& shape,
                   const FromBlocksOptions& options) {
  if (options.scales.defined()) format = as_weight_format(format);
  if (!is_weight_format(format)) fail("from_blocks: {} is no weight format", dtype_name(format));
  return with_given_sides(view_codes(raw, format, shape), options);
}

Tensor with_given_sides(const Tensor& codes, const FromBlocksOptions& options) {
  const DType format = codes.dtype();
  const Tensor& scales = options.scales;
  if (format_of(format).kind != FormatKind::ScalesApart) {
    if (scales.defined() || options.zero_points.defined() || options.global_scale.defined() ||
        options.groups.defined()) {
      fail("from_blocks: {} takes no separate scales", dtype_name(format));
    }
    return codes;
  }
  if (codes.ndim() < 2 || scales.ndim() != codes.ndim()) {
    fail("from_blocks: {} needs matrices and scales of as many dims; got scales {}",
         describe(codes), describe(scales));
  }
  const auto infer_block = [&]() -> ScaleBlock {
    if (format_of(format).has_column_groups) return {};
    return {infer_scale_span(codes.size(-2), scales.size(-2)),
            infer_scale_span(codes.size(-1), scales.size(-1))};
  };
  return codes.with_sides(sides_for(codes, options),
                          options.block ? *options.block : infer_block());
}

ExpertWeights split_expert_weights(const Tensor& fused) {
  if (fused.ndim() != 3 || fused.size(1) % 3 != 0 || !is_float(fused.dtype()) ||
      fused.layout() != Layout::Strided) {
    fail("split_expert_weights: w must be a float array [E, 3I, H]; got {}", describe(fused));
  }
  const int64_t width = fused.size(1) / 3;
  return {.gate = fused.slice(1, 0, width),
          .up = fused.slice(1, width, 2 * width),
          .down = fused.slice(1, 2 * width, 3 * width).swap_dims(1, 2)};
}

}  // namespace moemesh
