// Views of weights as checkpoints store them.
#include "moemesh/weights.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "core/formats.h"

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

Tensor view_codes(const Tensor& raw, DType format, Shape shape) {
  if (!raw.defined() || raw.is_list() || raw.is_distributed() || raw.device() != Device{} ||
      raw.layout() != Layout::Strided || format_of(raw.dtype()).block_values != 1) {
    fail("from_blocks: raw must be one array of bytes on the CPU; got {}", describe(raw));
  }
  Tensor codes = Tensor::view(raw.bytes(), std::move(shape), format, {}, raw.owner());
  const int64_t raw_bytes = raw.numel() * format_of(raw.dtype()).block_bytes;
  if (raw_bytes != codes.nbytes()) {
    fail("from_blocks: {} takes {} bytes; raw has {}", describe(codes), codes.nbytes(), raw_bytes);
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
         describe(raw), shape_text(raw.strides()));
  }
  Shape strides = codes.strides();
  std::copy_n(raw.strides().begin(), outer, strides.begin());
  return Tensor::view(raw.bytes(), codes.shape(), format, strides, raw.owner());
}

}  // namespace

Tensor from_blocks(const Tensor& raw, DType format, Shape shape, const FromBlocksOptions& options) {
  if (!is_weight_format(format)) fail("from_blocks: {} is no weight format", dtype_name(format));
  Tensor codes = view_codes(raw, format, std::move(shape));
  const Tensor& scales = options.scales;
  if (format_of(format).kind != FormatKind::ScalesApart) {
    if (scales.defined()) fail("from_blocks: {} takes no separate scales", dtype_name(format));
    return codes;
  }
  if (codes.ndim() < 2 || scales.ndim() != codes.ndim()) {
    fail("from_blocks: {} needs matrices and scales of as many dims; got scales {}",
         describe(codes), describe(scales));
  }
  if (options.block) return codes.with_scales(scales, *options.block);
  return codes.with_scales(scales, {infer_scale_span(codes.size(-2), scales.size(-2)),
                                    infer_scale_span(codes.size(-1), scales.size(-1))});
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
