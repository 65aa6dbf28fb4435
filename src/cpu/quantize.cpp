// quantize(): cuts weights into bands of rows, and encodes each band on some thread.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "core/formats.h"
#include "cpu/quantize_blocks.h"
#include "cpu/thread_pool.h"
#include "moemesh/weights.h"

namespace moemesh {
namespace {

constexpr int64_t kFp8Tile = 128;

/// Uninitialised codes, with scales of the kind that the format's checkpoints have.
Tensor empty_quantized(const Shape& shape, DType format) {
  Tensor codes = Tensor::empty(shape, format);
  if (format_of(format).kind != FormatKind::ScalesApart) return codes;
  const bool fp8 = format == DType::FP8_E4M3;
  const ScaleBlock block = fp8 ? ScaleBlock{kFp8Tile, kFp8Tile} : ScaleBlock{1, 32};
  Shape scales = shape;
  scales.end()[-2] = ceil_div(scales.end()[-2], block.rows);
  scales.back() = ceil_div(scales.back(), block.cols);
  const DType four_bit_scale = format == DType::MXFP4_HF ? DType::UInt8 : DType::BFloat16;
  return codes.with_scales(Tensor::empty(scales, fp8 ? DType::Float32 : four_bit_scale), block);
}

/// Rounds to nearest, ties to even. The magnitude is at most 448.
uint8_t float_to_e4m3(float value) {
  const float magnitude = std::abs(value);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  uint32_t code = (bits - ((127 - 7) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  // One unit in the last place of 2^14 is the format's smallest step, so this sum does the
  // rounding.
  if (magnitude < 0x1p-6F) code = std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 15;
  return static_cast<uint8_t>(code | (value < 0 ? 0x80 : 0));
}

void encode_fp8_band(const float* values, const Tensor& band) {
  constexpr float kLargest = 448;
  const int64_t cols = band.size(1);
  for (int64_t top = 0; top < band.size(0); top += kFp8Tile) {
    const int64_t bottom = std::min(top + kFp8Tile, band.size(0));
    for (int64_t left = 0; left < cols; left += kFp8Tile) {
      const auto for_each_value = [&, width = std::min(kFp8Tile, cols - left)](auto visit) {
        for (int64_t start = top * cols + left; start < bottom * cols; start += cols) {
          for (int64_t at = start; at < start + width; ++at) visit(at);
        }
      };
      float largest = 0;
      for_each_value([&](int64_t at) { largest = std::max(largest, std::abs(values[at])); });
      const float scale = std::max(largest / kLargest, 0x1p-126F);
      band.scales().data<float>()[top / kFp8Tile * band.scales().size(1) + left / kFp8Tile] = scale;
      for_each_value([&, codes = band.data<uint8_t>()](int64_t at) {
        codes[at] = float_to_e4m3(std::clamp(values[at] / scale, -kLargest, kLargest));
      });
    }
  }
}

void encode_block_band(const float* values, const Tensor& band) {
  const Format& format = format_of(band.dtype());
  const cpu::BlockEncoder encode = cpu::block_encoder(band.dtype());
  const bool scales_apart = band.scales().defined();
  uint8_t* block = band.data<uint8_t>();
  uint8_t* scale = scales_apart ? band.scales().data<uint8_t>() : nullptr;
  const int64_t scale_bytes = scales_apart ? band.scales().stride(1) : 0;
  for (const float* end = values + band.numel(); values != end; values += format.block_values) {
    encode(values, block, scale);
    block += format.block_bytes;
    scale += scale_bytes;
  }
}

void quantize_band(const Tensor& source, const Tensor& band) {
  const bool plain = is_plain(source.dtype()) && source.layout() == Layout::Strided;
  if (is_float(band.dtype())) return band.copy_from(plain ? source : dequantize(source));

  const Tensor floats = Tensor::empty(source.shape(), DType::Float32);
  floats.copy_from(plain ? source : dequantize(source));
  const float* values = floats.data<float>();
  const auto is_special = [](float value) { return !std::isfinite(value); };
  if (std::count_if(values, values + floats.numel(), is_special) != 0) {
    fail("quantize: array must be finite; it holds a NaN or an infinity");
  }
  (band.dtype() == DType::FP8_E4M3 ? encode_fp8_band : encode_block_band)(values, band);
}

/// Counts through all the dims before the last two.
Tensor matrix_at(Tensor stack, int64_t index) {
  if (stack.ndim() == 1) return stack.unsqueeze(0);
  while (stack.ndim() > 2) {
    const int64_t matrices = checked_numel({stack.shape().begin() + 1, stack.shape().end() - 2});
    stack = stack.select(0, index / matrices);
    index %= matrices;
  }
  return stack;
}

void check_quantize_arguments(const Tensor& array, DType format) {
  const Format& target = format_of(format);
  const bool can_encode =
      is_float(format) || format == DType::FP8_E4M3 || cpu::block_encoder(format) != nullptr;
  if (!can_encode) fail("quantize: format must be one that has an encoder; got {}", target.name);
  const int least_dims = target.kind == FormatKind::ScalesApart ? 2 : 1;
  if (array.ndim() < least_dims || array.is_distributed() || array.device() != Device{} ||
      !(is_weight_format(array.dtype()) || array.dtype() == DType::Float64)) {
    fail("quantize: array must be floats on the CPU with {} or more dims; got {}", least_dims,
         describe(array));
  }
  if (array.size(-1) % target.block_values != 0) {
    fail("quantize: the last dim of array must be a multiple of {} for {}; got {}",
         target.block_values, target.name, describe(array));
  }
}

}  // namespace

Tensor quantize(const Tensor& array, DType format) {
  check_quantize_arguments(array, format);
  Tensor result = empty_quantized(array.shape(), format);
  if (array.numel() == 0) return result;

  // A band's floats stay in the L2 cache.
  constexpr int64_t kBandValues = 65536;
  const Tensor first = matrix_at(array, 0);
  const int64_t rows = first.size(0);
  const int64_t band_rows = round_up(ceil_div(kBandValues, first.size(1)),
                                     std::lcm(first.granule(0), result.scale_block().rows));
  const int64_t bands = ceil_div(rows, band_rows);
  cpu::parallel_for(array.numel() / first.numel() * bands, [&](int64_t task) {
    const int64_t top = task % bands * band_rows;
    const auto band_of = [&](const Tensor& stack) {
      return matrix_at(stack, task / bands).slice(0, top, std::min(top + band_rows, rows));
    };
    quantize_band(band_of(array), band_of(result));
  });
  return result;
}

}  // namespace moemesh
