#include "models/layer_options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "io/messages.h"
#include "models/layer_tensors.h"

namespace moemesh {

std::vector<std::string> model_families() {
  std::vector<std::string> names;
  names.reserve(io::kFamilies.size());
  for (const io::Family& family : io::kFamilies) names.emplace_back(family.name);
  return names;
}

namespace io {
namespace {

std::vector<std::string_view> names_of(const Family& family, bool gguf) {
  std::vector<std::string_view> names;
  if (gguf) {
    for (const Architecture& architecture : family.gguf) names.push_back(architecture.name);
  } else if (!family.gguf_only) {
    names = {family.name};
    names.insert(names.end(), family.types.begin(), family.types.end());
  }
  std::erase(names, "");
  return names;
}

bool has_select_bias(const ModelFiles& model) {
  return std::ranges::any_of(LayerTensors::all_layers(model), [&](int layer) {
    const LayerTensors tensors(model, layer);
    return tensors.has(tensors.names().select_bias);
  });
}

const Family* find_family(const ModelFiles& model, std::string_view type) {
  const Family* found = nullptr;
  for (const Family& family : kFamilies) {
    if (std::ranges::count(names_of(family, model.is_gguf), type) == 0) continue;
    // One GGUF architecture covers DeepSeek-V2 and V3, and only the later has a selection bias.
    if (found == nullptr || has_select_bias(model)) found = &family;
  }
  return found;
}

float read_scale(const Config& config, const RoutingScale& scale) {
  if (const auto value = config.number({scale.key})) return *value;
  if (!scale.otherwise) fail_in(config.path(), "lacks '{}'", scale.key);
  return *scale.otherwise;
}

/// DeepSeek-V2 keeps group counts in its config even when it does not use them.
bool uses_groups(const Config& config, const Family& family) {
  if (family.group_score != GroupScore::Max) return true;
  const std::string method = config.text({"topk_method"}).value_or("greedy");
  if (method != "greedy" && method != "group_limited_greedy") {
    fail_in(config.path(), "has the topk_method {}; expected greedy or group_limited_greedy",
            quote(method));
  }
  return method != "greedy";
}

bool renormalizes(Renormalize rule, std::optional<bool> asked, int64_t top_k) {
  if (rule == Renormalize::Always || rule == Renormalize::Never) return rule == Renormalize::Always;
  return asked.value_or(rule == Renormalize::UnlessDeclined) &&
         (rule != Renormalize::IfAskedAndSeveral || top_k > 1);
}

Score read_score(const Config& config, const Family& family) {
  const auto name = family.score_key ? config.text({*family.score_key}) : std::nullopt;
  if (!name) return family.score;
  if (name == "softmax") return Score::Softmax;
  if (name == "sigmoid") return Score::Sigmoid;
  if (name == "sqrtsoftplus") return Score::SqrtSoftplus;
  fail_in(config.path(), "has the score {}; expected softmax, sigmoid or sqrtsoftplus",
          quote(*name));
}

void read_json_routing(const Config& config, const Family& family, LayerSpec& spec) {
  RoutingOptions& routing = spec.routing;
  routing.score = read_score(config, family);
  // transformers tests the value's truth, so null declines.
  const auto asked =
      config.is_null("norm_topk_prob") ? false : config.flag({"norm_topk_prob", "moe_renormalize"});
  routing.renormalize = renormalizes(family.renormalize, asked, spec.top_k);
  // ERNIE raises the sum to this floor. Adding it instead is the same only while it is tiny.
  if (config.number({"moe_norm_min"}).value_or(0) > 1e-12F) {
    fail_in(config.path(), "has a 'moe_norm_min' above 1e-12, which is not supported");
  }
  if (family.scale) routing.scale = read_scale(config, *family.scale);
  if (family.groups && uses_groups(config, family)) {
    routing.groups = config.count({"n_group", "num_expert_group"}).value_or(family.groups->count);
    routing.top_groups = config.count({"topk_group"}).value_or(family.groups->kept);
  }
}

/// Without a key, llama.cpp takes deepseek2 for DeepSeek-V2, unless it has GLM-4.7-Flash's sizes.
Score usual_score(const ModelFiles& model, const Config& config, const Family& family) {
  if (model.model_type() != "deepseek2") return family.score;
  const int64_t layers = config.count({"block_count"}).value_or(0) -
                         config.count({"nextn_predict_layers"}).value_or(0);
  const bool is_glm = (layers == 47 || layers == 48) && config.count({"vocab_size"}) == 154880;
  return is_glm ? Score::Sigmoid : Score::Softmax;
}

/// GGUF writes 0 for a scale, a count or a function that the model does not have.
void read_gguf_routing(const ModelFiles& model, const Config& config, const Family& family,
                       LayerSpec& spec) {
  const GgufKeys reads =
      std::ranges::find(family.gguf, model.model_type(), &Architecture::name)->keys;
  RoutingOptions& routing = spec.routing;
  routing.renormalize =
      renormalizes(reads.renormalize, config.flag({"expert_weights_norm"}), spec.top_k);
  const float scale = reads.scale ? config.number({"expert_weights_scale"}).value_or(0) : 0;
  if (scale != 0) routing.scale = scale;
  if (const int64_t groups = config.count({"expert_group_count"}).value_or(0); groups > 1) {
    routing.groups = groups;
    routing.top_groups = config.count({"expert_group_used_count"}).value_or(groups);
  }
  const int64_t function = reads.score ? config.count({"expert_gating_func"}).value_or(0) : 0;
  if (function > 4) fail_in(config.path(), "has the unknown expert_gating_func {}", function);
  const std::array scores = {usual_score(model, config, family), Score::Softmax, Score::Sigmoid,
                             Score::Softmax, Score::SqrtSoftplus};
  routing.score = scores.at(static_cast<size_t>(function));
  constexpr int64_t kSoftmaxOfChosen = 3;
  if (function != kSoftmaxOfChosen) return;
  routing.renormalize = true;
  if (has_select_bias(model) || routing.groups > 1) {
    fail_in(config.path(),
            "has expert_gating_func 3 with a selection bias or groups, which is not supported");
  }
}

void check_routing(const Config& config, const LayerSpec& spec) {
  const RoutingOptions& routing = spec.routing;
  const int64_t experts = spec.num_experts();
  if (routing.groups < 1 || experts % routing.groups != 0 || routing.top_groups < 1 ||
      routing.top_groups > routing.groups) {
    fail_in(config.path(), "cannot keep {} of {} equal groups of {} experts", routing.top_groups,
            routing.groups, experts);
  }
  const int64_t eligible = experts / routing.groups * routing.top_groups;
  if (spec.top_k < 1 || spec.top_k > eligible) {
    fail_in(config.path(), "asks for {} experts per token; expected 1 to {}", spec.top_k, eligible);
  }
  if (!std::isfinite(routing.scale)) fail_in(config.path(), "has an infinite routing scale");
}

/// Infinity for a limit of 0, which means none.
float read_limit(const Config& config, const Spellings& keys, float otherwise) {
  const float limit = config.number(keys).value_or(otherwise);
  if (limit < 0) fail_in(config.path(), "needs a positive '{}'", keys.front());
  return limit == 0 ? INFINITY : limit;
}

std::optional<float> unless_infinite(float limit) {
  return std::isinf(limit) ? std::nullopt : std::optional(limit);
}

ExpertOptions read_open_ai_activation(const Config& config) {
  const float alpha = config.number({"swiglu_alpha"}).value_or(1.702F);
  const float limit = config.number({"swiglu_limit"}).value_or(7.0F);
  if (!std::isfinite(alpha) || limit <= 0) {
    fail_in(config.path(), "needs a finite 'swiglu_alpha' and a positive 'swiglu_limit'");
  }
  return {.alpha = alpha, .clamp = unless_infinite(limit), .up_offset = 1.0F};
}

ExpertOptions read_situ(const Config& config, const KeyNames& keys) {
  const float alpha = read_limit(config, keys.situ_gate_limit, 0);
  if (std::isinf(alpha)) fail_in(config.path(), "needs a positive '{}'", keys.situ_gate_limit[0]);
  return {.activation = Activation::Situ,
          .alpha = alpha,
          .clamp = unless_infinite(read_limit(config, keys.situ_up_limit, 0))};
}

void read_clamps(const Config& config, Clamp kind, bool is_gguf, LayerSpec& spec) {
  if (kind == Clamp::None || kind == Clamp::OpenAi) return;
  const bool is_one_limit = kind == Clamp::AllExperts;
  const float routed = is_gguf
                           ? read_limit(config, {"swiglu_clamp_exp"}, 0)
                           : read_limit(config, {is_one_limit ? "swiglu_limit" : "swiglu_limits"},
                                        is_one_limit ? 10 : 0);
  const float shared =
      kind == Clamp::RoutedExperts
          ? INFINITY
          : read_limit(config, {is_gguf ? "swiglu_clamp_shexp" : "swiglu_limits_shared"},
                       is_one_limit ? routed : 0);
  ExpertOptions& options = spec.expert_options;
  options.clamp = unless_infinite(routed);
  if (shared != routed) spec.shared_clamp = shared;
  if (kind != Clamp::AfterActivation) return;
  if (options.activation != Activation::Silu)
    fail_in(config.path(), "must have the activation silu");
  options.activation = Activation::CappedSilu;
}

ExpertOptions read_activation(const Config& config, const Family& family, const KeyNames& keys,
                              bool is_gguf) {
  if (family.clamp == Clamp::OpenAi) return read_open_ai_activation(config);
  const auto name =
      family.activation_key && !is_gguf ? config.text({*family.activation_key}) : std::nullopt;
  if (name ? name == "situ" : family.activation == Activation::Situ) return read_situ(config, keys);
  if (!name) return {.activation = family.activation};
  if (name == "silu" || name == "swish") return {.activation = Activation::Silu};
  if (name == "gelu_pytorch_tanh" || name == "gelu_new")
    return {.activation = Activation::GeluTanh};
  if (name == "relu2") return {.activation = Activation::Relu2};
  fail_in(config.path(), "has the activation {}; expected silu, gelu_pytorch_tanh, relu2 or situ",
          quote(*name));
}

}  // namespace

const Family& family_of(const ModelFiles& model) {
  if (!model.config.defined()) {
    fail_in<FileError>(model.path, "config.json is missing; it must lie beside the weights");
  }
  const std::string type = model.model_type();
  const Family* family = find_family(model, type);
  if (family == nullptr && !model.is_gguf) {
    family = find_family(model, model.text_config().text({"model_type"}).value_or(""));
  }
  if (family != nullptr) return *family;

  std::vector<std::string_view> known;
  for (const Family& row : kFamilies) {
    for (const std::string_view name : names_of(row, model.is_gguf)) {
      if (std::ranges::count(known, name) == 0) known.push_back(name);
    }
  }
  fail_in(model.config.path(), "{} {} is no known MoE family; those are {}",
          model.is_gguf ? "architecture" : "model_type", quote(type), fmt::join(known, ", "));
}

void read_layer_options(const ModelFiles& model, const Config& config, const Family& family,
                        const KeyNames& keys, LayerSpec& spec) {
  const auto top_k = config.count(keys.top_k);
  if (!top_k) fail_in(config.path(), "lacks '{}'", keys.top_k.front());
  spec.top_k = *top_k;
  spec.routing.group_score = family.group_score;
  spec.routing.renormalize_epsilon = family.renormalize_epsilon;
  if (model.is_gguf) {
    read_gguf_routing(model, config, family, spec);
  } else {
    read_json_routing(config, family, spec);
  }
  check_routing(config, spec);
  spec.expert_options = read_activation(config, family, keys, model.is_gguf);
  read_clamps(config, family.clamp, model.is_gguf, spec);
  spec.weight_input = family.weight_input;
}

}  // namespace io
}  // namespace moemesh
