#include "models/stored_weights.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "core/formats.h"
#include "io/messages.h"
#include "models/quantization_config.h"
#include "models/scaled_views.h"
#include "models/stored_int4.h"
#include "moemesh/weights.h"

namespace moemesh::io {
namespace {

/// The tile or group of the config that gives this many scales. Without one, from_blocks() infers
/// it, but tiles of another size than the config's are an error.
std::optional<ScaleBlock> scale_tile(const ModelFiles& model, const Tensor& codes,
                                     const Tensor& scales) {
  std::vector<ScaleBlock> tiles = configured_tiles(model);
  for (const int64_t size : configured_groups(model)) tiles.push_back({1, size});
  for (const ScaleBlock& tile : tiles) {
    if (tile.rows > 0 && tile.cols > 0 && ceil_div(codes.size(-2), tile.rows) == scales.size(-2) &&
        ceil_div(codes.size(-1), tile.cols) == scales.size(-1)) {
      return tile;
    }
  }
  const bool is_tiled =
      scales.size(-2) > 1 && scales.size(-2) < codes.size(-2) && scales.size(-1) > 1;
  return tiles.empty() || !is_tiled ? std::nullopt : std::optional(tiles.front());
}

/// FP8 or int8, with a scale for each tile, group, row or matrix.
Tensor view_bytes(const ModelFiles& model, Tensor codes, Tensor scales) {
  if (codes.ndim() < 2) fail("quantised weights must be a matrix; got {}", describe(codes));
  // ModelOpt keeps the tiles' own dims: [rows, 1, columns, 1].
  if (scales.ndim() == codes.ndim() + 2 && scales.size(-1) == 1 && scales.size(-3) == 1) {
    scales = scales.select(-1, 0).select(-2, 0);
  }
  // One scale for all the experts may come as [1], and any may lack its last dims of size 1.
  while (scales.ndim() < codes.ndim()) scales = scales.unsqueeze(scales.ndim());
  if (codes.ndim() == 3 && scales.ndim() == 3 && scales.size(0) == 1) {
    scales = scales.broadcast_to({codes.size(0), scales.size(1), scales.size(2)});
  }
  const DType format = codes.dtype();
  // No format has a scale for each column. These are experts stored [E, in, out], so turn them.
  if (codes.ndim() == 3 && scales.shape() == Shape{codes.size(0), 1, codes.size(2)}) {
    codes = as_bytes(codes).swap_dims(1, 2);
    scales = scales.swap_dims(1, 2);
  }
  return from_blocks(codes, format, codes.shape(),
                     {.scales = scales, .block = scale_tile(model, codes, scales)});
}

/// Codes are [..., rows, cols / 2], or [..., rows, cols / 32, 16] in gpt-oss.
Tensor view_fp4(const Tensor& codes, DType format, FromBlocksOptions options) {
  const Tensor& scales = options.scales;
  const DType scale_type = format == DType::NVFP4_HF ? DType::FP8_E4M3 : DType::UInt8;
  if (scales.dtype() != scale_type || scales.ndim() < 2 || codes.ndim() < scales.ndim() ||
      !std::equal(scales.shape().begin(), scales.shape().end() - 1, codes.shape().begin())) {
    fail(
        "codes {} with scales {} are no known scheme; safetensors weights may be floats, FP8 E4M3, "
        "int8, MXFP4, NVFP4, or int4 from compressed-tensors, GPTQ or AWQ",
        describe(codes), describe(scales));
  }
  options.block = usual_storage(format).scale_block;
  Shape shape = scales.shape();
  shape.back() *= options.block->cols;
  return from_blocks(codes, format, shape, options);
}

Tensor global_scale(const ModelFiles& model, const WeightPieces& pieces) {
  const TensorInfo* info = pieces.multiplier != nullptr ? pieces.multiplier : pieces.divisor;
  if (info == nullptr)
    fail("it is NVFP4, but has neither a weight_scale_2 nor a weight_global_scale");
  if (!is_float(info->dtype))
    fail("{} must be floats; got {}", quote(info->name), quote(info->type));
  Tensor factors = model.view(*info).to(DType::Float32).clone();
  for (float& factor : std::span(factors.data<float>(), factors.numel())) {
    const float stored = factor;
    if (info == pieces.divisor) factor = 1 / stored;
    if (!std::isfinite(factor) || factor < 0) fail("{} cannot be {}", quote(info->name), stored);
  }
  return factors;
}

/// Some writers save the zero points of symmetric weights too.
void refuse_unless_zero(const ModelFiles& model, const TensorInfo& info) {
  const Tensor stored = model.view(info).contiguous();
  const std::span bytes(stored.bytes(), stored.nbytes());
  if (std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes)) return;
  fail("only int4 may be asymmetric, and {} is not 0", quote(info.name));
}

Tensor view_quantised(const ModelFiles& model, const WeightPieces& pieces) {
  if (pieces.smoothing != nullptr) fail("{} is not supported", quote(pieces.smoothing->name));
  if (pieces.codes->name.ends_with(".qweight")) return view_qweight(model, pieces);
  if (pieces.codes->dtype == DType::Int32) return view_packed_int4(model, pieces);
  if (pieces.groups != nullptr) fail("only int4 may have {}", quote(pieces.groups->name));
  if (pieces.zero_points != nullptr) refuse_unless_zero(model, *pieces.zero_points);

  const Tensor codes = model.view(*pieces.codes);
  const Tensor scales = model.view(*pieces.scales);
  if (scales.dtype() == DType::FP8_E4M3 || pieces.multiplier != nullptr ||
      pieces.divisor != nullptr) {
    return view_fp4(codes, DType::NVFP4_HF,
                    {.scales = scales, .global_scale = global_scale(model, pieces)});
  }
  // DeepSeek-V4 types its pairs of FP4 as int8, and there the scales are exponents.
  if (codes.dtype() == DType::FP8_E4M3 ||
      (codes.dtype() == DType::Int8 && is_float(scales.dtype()))) {
    return view_bytes(model, codes, scales);
  }
  return view_fp4(codes, DType::MXFP4_HF, {.scales = scales});
}

}  // namespace

Tensor view_weight(const ModelFiles& model, const std::string& name) {
  const TensorInfo* found = find_weight(model, name);
  const TensorInfo& info = found != nullptr ? *found : model.at(name);
  const std::string& path = model.path_of(info);
  Tensor codes = model.view(info);
  if (model.is_gguf || is_float(codes.dtype())) return codes;
  const WeightPieces pieces(model, name);
  if (pieces.scales == nullptr) {
    if (info.name == name && is_plain(codes.dtype())) return codes;
    fail_in(path, "tensor {} is quantised, but its scales are missing", quote(info.name));
  }
  return about_tensor(path, info.name, [&] { return view_quantised(model, pieces); });
}

std::vector<std::string> list_weights(const ModelFiles& model) {
  std::set<std::string> names;
  for (const TensorInfo& info : model.tensors) names.insert(info.name);
  for (const TensorInfo& info : model.tensors) {
    if (model.is_gguf || is_float(info.dtype)) continue;
    const std::string name = unquantised_name(info.name);
    const WeightPieces pieces(model, name);
    if (pieces.scales == nullptr) continue;
    for (const TensorInfo* piece : pieces.all()) {
      if (piece != nullptr) names.erase(piece->name);
    }
    names.insert(name);
  }
  return {names.begin(), names.end()};
}

}  // namespace moemesh::io

namespace moemesh {

std::vector<std::string> Checkpoint::weight_names() const { return io::list_weights(*contents_); }

Tensor Checkpoint::weight(std::string_view name) const {
  return io::view_weight(*contents_, std::string(name));
}

}  // namespace moemesh
