#include "synthetic.h"

#include <fmt/core.h>
#include <moemesh/moemesh.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <sstream>

#include "commands.h"
#include "progress.h"

namespace moemesh::cli {
namespace {

using Random = std::mt19937_64;

constexpr std::array<std::pair<std::string_view, LayerShape>, 3> kNamedShapes = {{
    {"small", {8, 64, 256, 4, 2}},
    {"base", {128, 2048, 8192, 16, 2}},
    {"qwen3-30b", {128, 2048, 768, 128, 8}},
}};

// Drawing every value of gigabytes would take minutes, so rows are copies from a pool.
constexpr int64_t kPoolRows = 512;

Tensor gaussian(const Shape& shape, float deviation, Random& random) {
  Tensor values = Tensor::empty(shape, DType::Float32);
  std::normal_distribution<float> normal(0, deviation);
  std::generate_n(values.data<float>(), values.numel(), [&] { return normal(random); });
  return values;
}

/// The byte e for which 2^(e - 127) is nearest to `scale`.
int nearest_exponent(float scale) { return 127 + static_cast<int>(std::lround(std::log2(scale))); }

/// Gives codes [E, rows, cols] scales near `scale`, in the blocks that checkpoints use.
Tensor attach_scales(const Tensor& codes, float scale, Random& random) {
  const ScaleBlock block =
      codes.dtype() == DType::FP8_E4M3 ? ScaleBlock{128, 128} : ScaleBlock{1, 32};
  Shape shape = codes.shape();
  shape[1] = (shape[1] + block.rows - 1) / block.rows;
  shape[2] = (shape[2] + block.cols - 1) / block.cols;
  const bool exponents = codes.dtype() == DType::MXFP4_HF;
  Tensor scales = Tensor::empty(shape, exponents ? DType::UInt8 : DType::Float32);
  const int64_t count = scales.numel();
  if (exponents) {
    const int exponent = nearest_exponent(scale);
    std::generate_n(scales.data<uint8_t>(), count, [&] { return exponent + random() % 2; });
  } else {
    std::uniform_real_distribution<float> around(0.7F * scale, 1.3F * scale);
    std::generate_n(scales.data<float>(), count, [&] { return around(random); });
  }
  return codes.with_scales(codes.dtype() == DType::INT4_CT ? scales.to(DType::BFloat16) : scales,
                           block);
}

bool has_scales_apart(DType format) {
  return format == DType::FP8_E4M3 || format == DType::MXFP4_HF || format == DType::INT4_CT;
}

/// Turns a block of random bytes into a valid one whose values are centred on zero.
void set_block_scale(DType format, uint8_t* block, float scale) {
  const auto set_half = [block](int offset, float value) {
    Tensor::view(block + offset, {}, DType::Float16)
        .copy_from(Tensor::view(&value, {}, DType::Float32));
  };
  switch (format) {
    case DType::MXFP4:
      block[0] = nearest_exponent(std::abs(scale)) + block[0] % 2;
      return;
    case DType::Q5_1:
      set_half(2, -15.5F * scale);
      break;
    case DType::Q4_K:
    case DType::Q5_K:  // each sub-block's minimum follows its scale
      std::memcpy(block + 8, block + 4, 4);
      for (int index = 12; index < 16; ++index) block[index] = block[index] % 16 * 17;
      set_half(2, (format == DType::Q4_K ? 7.5F : 15.5F) * scale);
      break;
    default:
      break;
  }
  set_half(format == DType::Q6_K ? 208 : 0, scale);
}

/// [1, rows, cols] of random codes, with any scales inside the blocks near `scale` in size.
Tensor random_codes(DType format, int64_t rows, int64_t cols, float scale, Random& random) {
  Tensor codes = Tensor::empty({1, rows, cols}, format);
  auto* bytes = codes.data<uint8_t>();
  const int64_t count = rows * codes.stride(1);
  std::generate_n(bytes, count, [&] { return static_cast<uint8_t>(random()); });
  if (format == DType::FP8_E4M3) {
    std::replace_if(
        bytes, bytes + count, [](uint8_t code) { return code % 128 == 127; }, 0);  // NaN
  }
  std::uniform_real_distribution<float> around(0.7F * scale, 1.3F * scale);
  for (int64_t at = 0; at < count && !has_scales_apart(format); at += codes.stride(2)) {
    set_block_scale(format, bytes + at, random() % 2 == 0 ? around(random) : -around(random));
  }
  return codes;
}

/// The root mean square of random codes at a scale of 1.
float natural_size(DType format, int64_t cols, Random& random) {
  Tensor sample = random_codes(format, 16, cols, 1, random);
  if (has_scales_apart(format)) sample = attach_scales(sample, 1, random);
  sample = dequantize(sample);
  const float* values = sample.data<float>();
  const double squares = std::inner_product(values, values + sample.numel(), values, 0.0);
  return static_cast<float>(std::sqrt(squares / static_cast<double>(sample.numel())));
}

Tensor random_weight(const char* name, const Shape& shape, DType format, Random& random) {
  Tensor weight = Tensor::empty(shape, format);
  const int64_t rows = shape[0] * shape[1];
  const int64_t pool_rows = std::min(rows, kPoolRows);
  float scale = 1 / std::sqrt(static_cast<float>(shape[2]));
  if (!is_float_format(format)) scale /= natural_size(format, shape[2], random);
  const Tensor pool = is_float_format(format)
                          ? gaussian({1, pool_rows, shape[2]}, scale, random).to(format)
                          : random_codes(format, pool_rows, shape[2], scale, random);

  Progress progress(fmt::format("making random {} weights", name));
  const int64_t row_bytes = pool.stride(1);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t pick = row < pool_rows ? row : static_cast<int64_t>(random() % pool_rows);
    std::memcpy(weight.bytes() + row * row_bytes, pool.bytes() + pick * row_bytes, row_bytes);
    progress.update(row, rows);
  }
  return has_scales_apart(format) ? attach_scales(weight, scale, random) : weight;
}

}  // namespace

LayerShape parse_shape(const std::string& text) {
  for (const auto& [name, shape] : kNamedShapes) {
    if (name == text) return shape;
  }
  std::string spaced = text;
  std::replace(spaced.begin(), spaced.end(), ',', ' ');
  std::istringstream numbers(spaced);
  LayerShape shape{};
  numbers >> shape.tokens >> shape.hidden >> shape.width >> shape.experts >> shape.top_k;
  if (numbers.fail() || !numbers.eof()) {
    throw UsageError(
        fmt::format("--shape: expected small, base, qwen3-30b or T,H,I,E,K; got '{}'", text));
  }
  if (shape.tokens < 0 || std::min({shape.hidden, shape.width, shape.top_k}) < 1 ||
      shape.top_k > shape.experts) {
    throw UsageError(
        fmt::format("--shape: expected T from 0, H and I from 1, and K from 1 to E; got {}", text));
  }
  return shape;
}

LayerSpec random_layer(const LayerShape& shape, DType format, uint64_t seed) {
  Random random(seed);
  const Shape inward = {shape.experts, shape.width, shape.hidden};
  LayerSpec spec;
  spec.family = "random";
  spec.top_k = shape.top_k;
  spec.experts.gate = random_weight("gate", inward, format, random);
  spec.experts.up = random_weight("up", inward, format, random);
  spec.experts.down =
      random_weight("down", {shape.experts, shape.hidden, shape.width}, format, random);
  spec.router = gaussian({shape.experts, shape.hidden},
                         1 / std::sqrt(static_cast<float>(shape.hidden)), random);
  if (is_float_format(format)) spec.router = spec.router.to(format);
  return spec;
}

Tensor random_input(int64_t tokens, int64_t hidden, uint64_t seed) {
  Random random(~seed);  // not the weights' stream
  return gaussian({tokens, hidden}, 1, random);
}

}  // namespace moemesh::cli
