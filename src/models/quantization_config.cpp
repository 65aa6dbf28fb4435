#include "models/quantization_config.h"

#include <algorithm>

#include "io/messages.h"

namespace moemesh::io {
namespace {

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

}  // namespace

std::optional<ScaleBlock> configured_tile(const ModelFiles& model) {
  std::vector<int64_t> tile = quantization_config(model).counts({"weight_block_size"});
  for (const Config& scheme : weight_schemes(model)) {
    if (tile.empty()) tile = scheme.counts({"block_structure"});
  }
  return tile.size() == 2 ? std::optional(ScaleBlock{tile[0], tile[1]}) : std::nullopt;
}

std::optional<int64_t> configured_group(const ModelFiles& model) {
  std::vector<Config> places = weight_schemes(model);
  places.push_back(quantization_config(model));
  for (const Config& place : places) {
    // -1 stands for whole rows.
    const float size = place.number({"group_size"}).value_or(-1);
    if (size >= 1) return place.count({"group_size"});
  }
  return std::nullopt;
}

void require_int4_scheme(const ModelFiles& model, bool has_zero_points) {
  std::vector<Config> schemes = weight_schemes(model);
  if (schemes.empty()) return;
  std::erase_if(schemes,
                [](const Config& scheme) { return scheme.count({"num_bits"}).value_or(4) != 4; });
  if (schemes.empty())
    fail("packed integers must be 4-bit, and the quantization_config has none such");
  const auto is_symmetric = [](const Config& scheme) {
    return scheme.flag({"symmetric"}).value_or(true);
  };
  if (!has_zero_points && std::ranges::none_of(schemes, is_symmetric)) {
    fail("it is asymmetric by the quantization_config, but its zero_point is missing");
  }
}

void require_awq_gemm(const ModelFiles& model) {
  const std::string version = quantization_config(model).text({"version"}).value_or("gemm");
  if (version != "gemm" && version != "GEMM") {
    fail("AWQ must be of version 'gemm'; the quantization_config says {}", quote(version));
  }
}

bool gptq_lowers_zero_points(const ModelFiles& model) {
  const Config config = quantization_config(model);
  if (!config.defined()) {
    fail(
        "GPTQ's versions store zero points differently, and no quantization_config in config.json "
        "says which this is");
  }
  if (config.text({"quant_method"}) == "awq") require_awq_gemm(model);
  const std::string format =
      config.text({"packing_format", "checkpoint_format", "format"}).value_or("gptq");
  if (format == "gptq" || format == "auto_round:auto_gptq") return true;
  if (format == "gptq_v2" || format == "auto_round" || format == "auto_round:gptqmodel")
    return false;
  fail("GPTQ must be in the format 'gptq' or 'gptq_v2'; the quantization_config says {}",
       quote(format));
}

bool gptq_reorders(const ModelFiles& model) {
  const Config config = quantization_config(model);
  return config.flag({"desc_act"}).value_or(false) &&
         !config.flag({"static_groups"}).value_or(false);
}

}  // namespace moemesh::io
