#include "models/stored_weights.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/formats.h"
#include "io/messages.h"
#include "moemesh/weights.h"

namespace moemesh::io {
namespace {

constexpr std::string_view kReadableSchemes =
    "safetensors weights may be floats, FP8 E4M3, MXFP4 or symmetric compressed-tensors int4";

constexpr std::array<std::string_view, 2> kCodeSuffixes = {"_blocks", "_packed"};
constexpr std::array<std::string_view, 3> kScaleSuffixes = {"_scale_inv", "_scale", "_scales"};

const TensorInfo* find_with_suffix(const ModelFiles& model, const std::string& name,
                                   const auto& suffixes) {
  for (const std::string_view suffix : suffixes) {
    if (const TensorInfo* info = model.find(name + std::string(suffix))) return info;
  }
  return nullptr;
}

/// `sibling` in the module of "module.weight".
const TensorInfo* find_in_module(const ModelFiles& model, std::string_view name,
                                 std::string_view sibling) {
  if (!name.ends_with(".weight")) return nullptr;
  return model.find(fmt::format("{}.{}", name.substr(0, name.rfind('.')), sibling));
}

const TensorInfo* find_scales(const ModelFiles& model, const std::string& name) {
  const TensorInfo* scales = find_with_suffix(model, name, kScaleSuffixes);
  return scales != nullptr ? scales : find_in_module(model, name, "scale");
}

Config quantization_config(const ModelFiles& model) {
  Config config = model.config.child({"quantization_config"});
  return config.defined() ? config : model.text_config().child({"quantization_config"});
}

/// What compressed-tensors says of the weights in each of its groups of modules.
std::vector<Config> weight_schemes(const ModelFiles& model) {
  std::vector<Config> schemes;
  for (const Config& group : quantization_config(model).child({"config_groups"}).children()) {
    schemes.push_back(group.child({"weights"}));
  }
  return schemes;
}

/// Shapes alone cannot tell the tile when the last one is ragged, so the config goes first.
std::optional<ScaleBlock> fp8_tile(const ModelFiles& model, const Tensor& scales) {
  std::vector<int64_t> tile = quantization_config(model).counts({"weight_block_size"});
  for (const Config& scheme : weight_schemes(model)) {
    if (tile.empty()) tile = scheme.counts({"block_structure"});
  }
  if (tile.size() != 2 || scales.ndim() < 2) return std::nullopt;
  return ScaleBlock{tile[0], tile[1]};
}

Tensor view_fp8(const Tensor& codes, Tensor scales, std::optional<ScaleBlock> tile) {
  // One scale for a matrix or for each row may come without its dims of size 1.
  while (scales.ndim() < codes.ndim()) scales = scales.unsqueeze(scales.ndim());
  return from_blocks(codes, DType::FP8_E4M3, codes.shape(), {.scales = scales, .block = tile});
}

/// Codes are [..., rows, cols / 32, 16] or [..., rows, cols / 2].
Tensor view_mxfp4(const Tensor& codes, const Tensor& scales) {
  if (scales.dtype() != DType::UInt8 || scales.ndim() < 2 || codes.ndim() < scales.ndim() ||
      !std::equal(scales.shape().begin(), scales.shape().end() - 1, codes.shape().begin())) {
    fail("codes {} with scales {} are no known scheme; {}", describe(codes), describe(scales),
         kReadableSchemes);
  }
  Shape shape = scales.shape();
  shape.back() *= 32;
  return from_blocks(codes, DType::MXFP4_HF, shape, {.scales = scales, .block = ScaleBlock{1, 32}});
}

Tensor view_int4(const Tensor& codes, const Tensor& scales, const Tensor& true_shape) {
  if (codes.ndim() < 2) fail("packed weights must be a matrix; got {}", describe(codes));
  Shape shape = codes.shape();
  shape.back() *= 8;
  if (true_shape.defined()) {
    const Tensor sizes = true_shape.to(DType::Int64).clone();
    if (sizes.numel() < 2 || sizes.data<int64_t>()[sizes.numel() - 1] != shape.back() ||
        sizes.data<int64_t>()[sizes.numel() - 2] != codes.size(-2)) {
      fail("its weight_shape does not fit {} as 4-bit codes; {}", describe(codes),
           kReadableSchemes);
    }
  }
  if (!is_float(scales.dtype())) fail("int4 scales must be floats; got {}", describe(scales));
  return from_blocks(codes, DType::INT4_CT, shape, {.scales = scales, .block = {}});
}

/// Why integer codes cannot be read as plain symmetric int4; empty if they can.
std::string_view int4_obstacle(const ModelFiles& model, const std::string& name) {
  if (model.find(name + "_g_idx") != nullptr) return "has reordered columns (g_idx)";
  const std::vector<Config> schemes = weight_schemes(model);
  const auto is_int4 = [](const Config& scheme) {
    return scheme.count({"num_bits"}).value_or(4) == 4 && scheme.flag({"symmetric"}).value_or(true);
  };
  if (!schemes.empty() && std::ranges::none_of(schemes, is_int4)) {
    return "is asymmetric or not 4-bit, by the quantization_config";
  }
  return model.find(name + "_zero_point") != nullptr ? "is asymmetric (it has a zero_point)" : "";
}

}  // namespace

const TensorInfo* find_weight(const ModelFiles& model, const std::string& name) {
  if (const TensorInfo* info = model.find(name)) return info;
  if (const TensorInfo* info = find_with_suffix(model, name, kCodeSuffixes)) return info;
  return find_in_module(model, name, "qweight");
}

Tensor view_weight(const ModelFiles& model, const std::string& name) {
  const TensorInfo* found = find_weight(model, name);
  const TensorInfo& info = found != nullptr ? *found : model.at(name);
  const std::string& path = model.path_of(info);
  const auto refuse = [&](std::string_view why) {
    fail_in(path, "tensor {} {}; {}", quote(info.name), why, kReadableSchemes);
  };
  if (info.name.ends_with(".qweight")) refuse("is GPTQ or AWQ");

  Tensor codes = model.view(info);
  if (model.is_gguf || is_float(codes.dtype())) return codes;
  const TensorInfo* scale_info = find_scales(model, name);
  if (scale_info == nullptr) {
    if (info.name == name && is_plain(codes.dtype())) return codes;
    fail_in(path, "tensor {} is quantised, but its scales are missing", quote(info.name));
  }
  const Tensor scales = model.view(*scale_info);

  if (codes.dtype() == DType::FP8_E4M3) {
    const std::optional<ScaleBlock> tile = fp8_tile(model, scales);
    return about_tensor(path, info.name, [&] { return view_fp8(codes, scales, tile); });
  }
  if (codes.dtype() == DType::Int32) {
    if (const std::string_view why = int4_obstacle(model, name); !why.empty()) refuse(why);
    const TensorInfo* shape_info = model.find(name + "_shape");
    const Tensor true_shape = shape_info != nullptr ? model.view(*shape_info) : Tensor();
    return about_tensor(path, info.name, [&] { return view_int4(codes, scales, true_shape); });
  }
  if (scales.dtype() == DType::FP8_E4M3) refuse("is NVFP4");
  return about_tensor(path, info.name, [&] { return view_mxfp4(codes, scales); });
}

std::vector<std::string> list_weights(const ModelFiles& model) {
  std::set<std::string> names;
  for (const TensorInfo& info : model.tensors) names.insert(info.name);
  for (const TensorInfo& info : model.tensors) {
    if (model.is_gguf || is_float(info.dtype)) continue;
    std::string name = info.name;
    for (const std::string_view suffix : kCodeSuffixes) {
      if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
    }
    const TensorInfo* scales = find_scales(model, name);
    if (scales == nullptr) continue;
    for (const std::string& piece : {info.name, scales->name, name + "_shape"}) names.erase(piece);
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
