// The kernel of quantize(): cuts weights into bands of rows, and encodes each band on some thread.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/check.h"
#include "core/formats.h"
#include "core/views.h"
#include "core/weight_kernels.h"
#include "cpu/quantize/quantize_blocks.h"
#include "workers/kernels.h"

namespace moemesh::cpu {
namespace {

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
  const ScaleBlock tile = band.scale_block();
  for (int64_t top = 0; top < band.size(0); top += tile.rows) {
    const int64_t bottom = std::min(top + tile.rows, band.size(0));
    for (int64_t left = 0; left < cols; left += tile.cols) {
      const auto for_each_value = [&, width = std::min(tile.cols, cols - left)](auto visit) {
        for (int64_t start = top * cols + left; start < bottom * cols; start += cols) {
          for (int64_t at = start; at < start + width; ++at) visit(at);
        }
      };
      float largest = 0;
      for_each_value([&](int64_t at) { largest = std::max(largest, std::abs(values[at])); });
      const float scale = std::max(largest / kLargest, 0x1p-126F);
      band.scales().data<float>()[top / tile.rows * band.scales().size(1) + left / tile.cols] =
          scale;
      for_each_value([&, codes = band.data<uint8_t>()](int64_t at) {
        codes[at] = float_to_e4m3(std::clamp(values[at] / scale, -kLargest, kLargest));
      });
    }
  }
}

void encode_block_band(const float* values, const Tensor& band) {
  const Format& format = format_of(band.dtype());
  const BlockEncoder encode = block_encoder(band.dtype());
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

void quantize_band(Scratch& scratch, const Tensor& source, const Tensor& band) {
  if (is_float(band.dtype())) return band.copy_from(source);
  Scratch::Frame frame(scratch);
  const Tensor floats = frame.tensor(source.shape(), DType::Float32);
  floats.copy_from(source);
  const float* values = floats.data<float>();
  const auto is_special = [](float value) { return !std::isfinite(value); };
  if (std::count_if(values, values + floats.numel(), is_special) != 0) {
    fail("quantize: array must be finite; it holds a NaN or an infinity");
  }
  (band.dtype() == DType::FP8_E4M3 ? encode_fp8_band : encode_block_band)(values, band);
}

void run_quantize(const Tensor& array, const Tensor& result) {
  // A band's floats stay in the L2 cache.
  constexpr int64_t kBandValues = 65536;
  const int64_t rows = array.size(-2);
  const int64_t band_rows =
      round_up(ceil_div(kBandValues, array.size(-1)), result.scale_block().rows);
  const int64_t bands = ceil_div(rows, band_rows);
  workers::run_tasks(matrix_count(array) * bands, [&](int64_t task, Worker& worker) {
    const int64_t top = task % bands * band_rows;
    const auto band_of = [&](const Tensor& stack) {
      return matrix_at(stack, task / bands).slice(0, top, std::min(top + band_rows, rows));
    };
    quantize_band(worker.scratch(), band_of(array), band_of(result));
  });
}

std::vector<DType> formats_with_encoders() {
  std::vector<DType> formats;
  for (const Format& format : kFormats) {
    const DType dtype = format.dtype;
    if (is_float(dtype) || dtype == DType::FP8_E4M3 || block_encoder(dtype) != nullptr) {
      formats.push_back(dtype);
    }
  }
  return formats;
}

const RegisterKernel<kernel::Quantize> kQuantize({.dtypes = formats_with_encoders(),
                                                  .run = run_quantize});

}  // namespace
}  // namespace moemesh::cpu
