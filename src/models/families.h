#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "moemesh/op_options.h"

namespace moemesh::io {

/// Whether the chosen scores are divided by their sum. "Asked" is norm_topk_prob in config.json,
/// and expert_weights_norm in GGUF.
enum class Renormalize : uint8_t { Always, Never, UnlessDeclined, IfAsked, IfAskedAndSeveral };

enum class Presence : uint8_t { Never, IfConfigured, Required };

enum class Clamp : uint8_t {
  None,
  OpenAi,           // with an alpha, and up + 1
  AllExperts,       // before the activation
  RoutedExperts,    // the same, but not the shared one
  AfterActivation,  // with limits of their own for the routed and the shared experts
};

/// Where config.json holds the factor of the routing weights.
struct RoutingScale {
  std::string_view key = "routed_scaling_factor";
  std::optional<float> otherwise = 1.0F;  // empty if the family's model_types disagree on it
};

struct Groups {
  int count;
  int kept;
};

/// Which keys llama.cpp reads for an architecture. It ignores the others, and so do we.
struct GgufKeys {
  Renormalize renormalize = Renormalize::Always;
  bool scale = false;
  bool score = false;
};

inline constexpr GgufKeys kAllKeys = {Renormalize::IfAsked, true, true};
inline constexpr GgufKeys kNeverRenormalized = {Renormalize::Never};

struct Architecture {
  std::string_view name;
  GgufKeys keys = {};
};

/// How a family's MoE block differs from Mixtral's. Sizes and layouts come from the files.
struct Family {
  std::string_view name;                       // also a model_type, unless it is gguf_only
  std::array<std::string_view, 4> types = {};  // its other model_types
  std::array<Architecture, 3> gguf = {};
  bool gguf_only = false;

  Score score = Score::Softmax;
  Renormalize renormalize = Renormalize::Always;
  float renormalize_epsilon = 0.0F;
  // Set where the model reads them from config.json, to what it takes when they are not there.
  std::optional<std::string_view> score_key = {};
  std::optional<RoutingScale> scale = {};
  std::optional<Groups> groups = {};
  GroupScore group_score = GroupScore::Top2;
  Presence select_bias = Presence::Never;

  Presence shared_expert = Presence::IfConfigured;
  bool shared_router = false;
  bool gated = true;
  Activation activation = Activation::Silu;
  std::optional<std::string_view> activation_key = "hidden_act";  // which may name another
  Clamp clamp = Clamp::None;
  bool open_ai_experts = false;  // biases everywhere, and gate and up in alternate rows
  bool weight_input = false;
  bool has_token_tables = false;  // by which some layers choose their experts
  bool norms_inputs = false;      // the router and the experts each have their own RMS norm
  bool dense_ffn_beside = false;  // on another input, so no part of the block

  // Only plans from a config.json need these.
  bool gates_attention = false;  // by a product as wide as the queries
  bool unusual_layers = false;   // with weights outside the experts that they cannot count
};

constexpr Family gguf_family(std::string_view name, GgufKeys keys = {},
                             Score score = Score::Softmax, Clamp clamp = Clamp::None) {
  return {.name = name,
          .gguf = {Architecture{name, keys}},
          .gguf_only = true,
          .score = score,
          .select_bias = Presence::IfConfigured,
          .clamp = clamp};
}

/// The one table of model families. docs/extending.md says how to add a row.
inline constexpr std::array kFamilies = {
    Family{.name = "mixtral", .types = {"minimax"}, .gguf = {{{"llama"}, {"mistral3"}}}},
    Family{.name = "qwen2_moe",
           .gguf = {{{"qwen2moe", kNeverRenormalized}}},
           .renormalize = Renormalize::IfAsked,
           .shared_expert = Presence::Required,
           .shared_router = true},
    Family{.name = "qwen3_moe", .gguf = {{{"qwen3moe"}}}, .renormalize = Renormalize::IfAsked},
    Family{.name = "qwen3_vl_moe", .types = {"qwen3_vl_moe_text"}, .gguf = {{{"qwen3vlmoe"}}}},
    Family{.name = "qwen3_next",
           .gguf = {{{"qwen3next"}}},
           .renormalize = Renormalize::UnlessDeclined,
           .shared_expert = Presence::Required,
           .shared_router = true,
           .gates_attention = true},
    Family{.name = "qwen3_5_moe",
           .types = {"qwen3_5_moe_text"},
           .gguf = {{{"qwen35moe"}, {"clover_moe"}}},
           .shared_expert = Presence::Required,
           .shared_router = true,
           .gates_attention = true},
    Family{.name = "olmoe",
           .gguf = {{{"olmoe", kNeverRenormalized}}},
           .renormalize = Renormalize::IfAsked},
    Family{.name = "deepseek_v2",
           .gguf = {{{"deepseek2", kAllKeys}}},
           .renormalize = Renormalize::Never,
           .scale = RoutingScale{},
           .groups = Groups{1, 1},
           .group_score = GroupScore::Max},
    Family{.name = "deepseek_v3",
           .types = {"deepseek_v32", "kimi_k2", "kimi_k25"},
           .gguf = {{{"deepseek2", kAllKeys}, {"deepseek32", kAllKeys}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{.otherwise = 2.5F},
           .groups = Groups{8, 4},
           .select_bias = Presence::Required},
    Family{.name = "glm4_moe",
           .types = {"glm4_moe_lite", "glm_moe_dsa"},
           .gguf = {{{"glm4moe", kAllKeys}, {"glm-dsa", kAllKeys}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{.otherwise = std::nullopt},
           .groups = Groups{1, 1},
           .select_bias = Presence::Required},
    Family{.name = "gpt_oss",
           .gguf = {{{"gpt-oss"}}},
           .clamp = Clamp::OpenAi,
           .open_ai_experts = true},
    Family{.name = "granitemoe",
           .types = {"granitemoeshared", "granitemoehybrid"},
           .gguf = {{{"granitemoe"}, {"granitehybrid"}, {"granite"}}}},
    Family{.name = "llama4",
           .types = {"llama4_text"},
           .gguf = {{{"llama4", kNeverRenormalized}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::Never,
           .shared_expert = Presence::Required,
           .weight_input = true},
    Family{.name = "minimax_m2",
           .gguf = {{{"minimax-m2", {.score = true}}}},
           .score = Score::Sigmoid,
           .select_bias = Presence::Required},
    Family{.name = "ernie4_5_moe",
           .gguf = {{{"ernie4_5-moe"}}},
           .renormalize_epsilon = 1e-12F,
           .select_bias = Presence::Required},
    Family{.name = "lfm2_moe",
           .gguf = {{{"lfm2moe", {.score = true}}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-6F,
           .scale = RoutingScale{},
           .select_bias = Presence::IfConfigured,
           .activation_key = std::nullopt},
    Family{.name = "nemotron_h",
           .gguf = {{{"nemotron_h_moe", {Renormalize::IfAsked, true}}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{},
           .groups = Groups{1, 1},
           .select_bias = Presence::Required,
           .shared_expert = Presence::Required,
           .gated = false,
           .activation = Activation::Relu2,
           .activation_key = "mlp_hidden_act"},
    Family{.name = "afmoe",
           .gguf = {{{"afmoe", kAllKeys}}},
           .score = Score::Sigmoid,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{.key = "route_scale"},
           .select_bias = Presence::Required,
           .gates_attention = true},
    Family{.name = "qwen4_moe",
           .types = {"qwen4_moe_text", "qwen4_exp", "qwen4_exp_text"},
           .gguf = {{{"qwen4exp"}}},
           .renormalize = Renormalize::UnlessDeclined,
           .shared_expert = Presence::Required,
           .shared_router = true,
           .gates_attention = true,
           .unusual_layers = true},
    Family{.name = "gemma4",
           .types = {"gemma4_text"},
           .gguf = {{{"gemma4"}}},
           .activation = Activation::GeluTanh,
           .activation_key = "hidden_activation",
           .norms_inputs = true,
           .dense_ffn_beside = true,
           .unusual_layers = true},
    Family{.name = "deepseek_v4",
           .gguf = {{{"deepseek4", kAllKeys},
                     {"deepseek41", {Renormalize::IfAskedAndSeveral, true, true}}}},
           .score = Score::SqrtSoftplus,
           .renormalize_epsilon = 1e-20F,
           .score_key = "scoring_func",
           .scale = RoutingScale{.otherwise = 1.5F},
           .select_bias = Presence::Required,
           .shared_expert = Presence::Required,
           .clamp = Clamp::AllExperts,
           .has_token_tables = true,
           .unusual_layers = true},
    Family{.name = "glm5_next",
           .types = {"glm5_next_text"},
           .gguf = {{{"glm5-next", kAllKeys}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{.otherwise = 2.5F},
           .groups = Groups{1, 1},
           .select_bias = Presence::Required,
           .clamp = Clamp::AllExperts,
           .unusual_layers = true},
    Family{.name = "kimi_linear",
           .gguf = {{{"kimi-linear", {Renormalize::Always, true, true}}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .score_key = "moe_router_activation_func",
           .scale = RoutingScale{.otherwise = 2.446F},
           .groups = Groups{1, 1},
           .select_bias = Presence::Required,
           .unusual_layers = true},
    Family{.name = "kimi_k3",
           .types = {"kimi_k31"},
           .gguf = {{{"kimi-k3", kAllKeys}, {"kimi-k31", kAllKeys}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .score_key = "moe_router_activation_func",
           .scale = RoutingScale{.otherwise = std::nullopt},
           .groups = Groups{1, 1},
           .select_bias = Presence::Required,
           .activation = Activation::Situ,
           .unusual_layers = true},
    Family{.name = "minimax_m3_vl",
           .types = {"minimax_m3_vl_text"},
           .gguf = {{{"minimax-m3", kAllKeys}}},
           .score = Score::Sigmoid,
           .scale = RoutingScale{.otherwise = 2.0F},
           .select_bias = Presence::Required,
           .shared_expert = Presence::Required,
           .clamp = Clamp::OpenAi},
    Family{.name = "mimo_v2_flash",
           .gguf = {{{"mimo2"}}},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{},
           .groups = Groups{1, 1},
           .select_bias = Presence::Required,
           .unusual_layers = true},
    Family{.name = "hy_v3",
           .gguf = {{{"hy_v3", kAllKeys}}},
           .score = Score::Sigmoid,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{"router_scaling_factor", 2.826F},
           .select_bias = Presence::Required},
    Family{.name = "step3p7",
           .types = {"step3p5"},
           .gguf = {{{"step35", kAllKeys}}},
           .score = Score::Sigmoid,
           .scale = RoutingScale{.key = "moe_router_scaling_factor"},
           .select_bias = Presence::Required,
           .shared_expert = Presence::Required,
           .clamp = Clamp::AfterActivation,
           .unusual_layers = true},
    Family{.name = "mistral4",
           .gguf = {{{"mistral4", kAllKeys}}},
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{},
           .groups = Groups{1, 1},
           .select_bias = Presence::IfConfigured},
    Family{.name = "mistral_large4",
           .types = {"mistral_large4_text"},
           .gguf = {{{"mistral-large4", kAllKeys}}},
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{},
           .groups = Groups{1, 1}},

    Family{.name = "arctic", .gguf = {{{"arctic"}}}, .gguf_only = true, .dense_ffn_beside = true},
    Family{.name = "grok",
           .gguf = {{{"grok"}}},
           .gguf_only = true,
           .activation = Activation::GeluTanh},
    gguf_family("bailingmoe", {Renormalize::IfAsked, true}),
    gguf_family("bailingmoe2", kAllKeys),
    gguf_family("bailingmoe3", kAllKeys, Score::Sigmoid, Clamp::AfterActivation),
    gguf_family("beam", kAllKeys, Score::Sigmoid),
    gguf_family("dbrx"),
    gguf_family("deepseek", {Renormalize::Never, true}),
    gguf_family("dots1", kAllKeys, Score::Sigmoid),
    gguf_family("dots3note", kAllKeys, Score::Sigmoid),
    gguf_family("exaone-moe", kAllKeys, Score::Sigmoid),
    gguf_family("flint", kAllKeys, Score::Sigmoid),
    gguf_family("hunyuan-moe"),
    gguf_family("hy_v4", kAllKeys, Score::Sigmoid, Clamp::RoutedExperts),
    gguf_family("k2-horizon", kAllKeys, Score::Sigmoid),
    gguf_family("laguna", kAllKeys, Score::Sigmoid),
    gguf_family("llada-moe", kNeverRenormalized),
    gguf_family("maion-coder"),
    gguf_family("maple", {}, Score::Softmax, Clamp::RoutedExperts),
    gguf_family("mellum", {Renormalize::UnlessDeclined, false, true}),
    gguf_family("minicpm"),
    gguf_family("minimax-01"),
    gguf_family("phimoe"),
    gguf_family("rnd1"),
    gguf_family("xing4_0", kAllKeys),
};

}  // namespace moemesh::io
