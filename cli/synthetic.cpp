#include "synthetic.h"

#include <fmt/core.h>
#include <moemesh/moemesh.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <sstream>

#include "commands.h"
#include "progress.h"
#include "random_codes.h"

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

/// Fills [E, rows, cols] with the rows of a matrix: each of them once, and then at random.
void draw_rows(const char* name, const Tensor& pool, const Tensor& drawn, Random& random) {
  Progress progress(fmt::format("making random {} weights", name));
  const int64_t rows = drawn.size(0) * drawn.size(1);
  const int64_t row_bytes = pool.stride(0);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t pick = row < pool.size(0) ? row : static_cast<int64_t>(random() % pool.size(0));
    std::memcpy(drawn.bytes() + row * row_bytes, pool.bytes() + pick * row_bytes, row_bytes);
    progress.update(row, rows);
  }
}

Tensor rounded_gaussians(const char* name, const Shape& shape, DType format, Random& random) {
  Tensor weight = Tensor::empty(shape, format);
  const Shape pool_shape = {std::min(shape[0] * shape[1], kPoolRows), shape[2]};
  const float deviation = 1 / std::sqrt(static_cast<float>(shape[2]));
  const Tensor pool = quantize(gaussian(pool_shape, deviation, random), format);
  draw_rows(name, pool, weight, random);
  if (!pool.scales().defined()) return weight;
  const ScaleBlock block = pool.scale_block();
  const Tensor scales = Tensor::empty(
      {shape[0], (shape[1] - 1) / block.rows + 1, pool.scales().size(1)}, pool.scales().dtype());
  draw_rows(name, pool.scales(), scales, random);
  return weight.with_scales(scales, block);
}

/// With a scale for each expert, where the values alone are not of the right size.
std::pair<Tensor, Tensor> random_weight(const char* name, const Shape& shape, DType format,
                                        Random& random) {
  if (has_encoder(format)) return {rounded_gaussians(name, shape, format, random), {}};
  const Tensor weight = random_codes(shape, format, random);
  const float scale = 1 / (root_mean_square(dequantize(weight.select(0, 0))) *
                           std::sqrt(static_cast<float>(shape[2])));
  return {weight, Tensor::view(&scale, {}, DType::Float32).broadcast_to({shape[0]}).clone()};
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
  if (numbers.fail() || !numbers.eof() || std::count(text.begin(), text.end(), ',') != 4) {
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
  ExpertOptions& options = spec.expert_options;
  std::tie(spec.experts.gate, options.gate_scale) = random_weight("gate", inward, format, random);
  std::tie(spec.experts.up, options.up_scale) = random_weight("up", inward, format, random);
  std::tie(spec.experts.down, options.down_scale) =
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
