#include "models/quantization_config.h"

#include <algorithm>

#include "io/messages.h"

namespace moemesh::io {
namespace {

/// What compressed-tensors says of the weights in each of its groups of modules.
std::vector<Config> weight_schemes(const ModelFiles& model) {
  std::vector<Config> schemes;
  for (const Config& group : quantization_config(model).child({"config_groups"}).children()) {
    schemes.push_back(group.child({"weights"}));
  }
  return schemes;
}

/// Every place that may say how many weights share a scale.
std::vector<Config> scale_settings(const ModelFiles& model) {
  std::vector<Config> places = weight_schemes(model);
  places.push_back(quantization_config(model));
  return places;
}

}  // namespace

Config quantization_config(const ModelFiles& model) {
  const Config::Keys keys = {"quantization_config", "compression_config"};
  Config config = model.config.child(keys);
  return config.defined() ? config : model.text_config().child(keys);
}

std::vector<ScaleBlock> configured_tiles(const ModelFiles& model) {
  std::vector<ScaleBlock> tiles;
  for (const Config& place : scale_settings(model)) {
    const std::vector<int64_t> tile = place.counts({"weight_block_size", "block_structure"});
    if (tile.size() == 2) tiles.push_back({tile[0], tile[1]});
  }
  return tiles;
}

std::optional<int64_t> retained_experts(const ModelFiles& model, int layer) {
  const Config sparsity = quantization_config(model).child({"moe_sparsity_config"});
  const std::string method = sparsity.text({"method"}).value_or("prune");
  if (method != "prune") {
    fail_in(sparsity.path(), "has the moe_sparsity_config method {}; expected prune",
            quote(method));
  }
  return sparsity.at_layer(layer).count({"num_experts"});
}

std::vector<int64_t> configured_groups(const ModelFiles& model) {
  std::vector<int64_t> groups;
  for (const Config& place : scale_settings(model)) {
    // -1 stands for whole rows.
    if (place.number({"group_size"}).value_or(-1) < 1) continue;
    groups.push_back(place.count({"group_size"}).value_or(1));
  }
  return groups;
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
