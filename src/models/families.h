#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "moemesh/op_options.h"

namespace moemesh::io {

/// Whether the chosen scores are divided by their sum. "Asked" is norm_topk_prob in config.json.
enum class Renormalize : uint8_t {
  Always,
  Never,
  UnlessDeclined,
  IfAsked,
  IfAskedOrGguf,  // GGUF files of the family carry no key, and all their models ask
};

enum class Presence : uint8_t { IfConfigured, Required };

/// Where config.json holds the factor of the routing weights.
struct RoutingScale {
  std::string_view key = "routed_scaling_factor";
  std::optional<float> otherwise = 1.0F;  // empty if the family's model_types disagree on it
};

struct Groups {
  int count;
  int kept;
};

/// How a family's MoE block differs from Mixtral's. Sizes and layouts come from the files.
struct Family {
  std::string_view name;                       // also a model_type
  std::array<std::string_view, 4> types = {};  // its other model_types
  std::array<std::string_view, 3> gguf = {};   // its architectures in GGUF

  Score score = Score::Softmax;
  Renormalize renormalize = Renormalize::Always;
  float renormalize_epsilon = 0.0F;
  // Set where the model reads them from config.json, to what it takes when they are not there.
  std::optional<RoutingScale> scale = {};
  std::optional<Groups> groups = {};
  GroupScore group_score = GroupScore::Top2;
  Presence select_bias = Presence::IfConfigured;

  Presence shared_expert = Presence::IfConfigured;
  bool shared_router = false;
  bool gated = true;
  Activation activation = Activation::Silu;
  std::optional<std::string_view> activation_key = "hidden_act";  // which may name another
  // gpt-oss: clamped SwiGLU with up + 1, biases everywhere, gate and up in alternate rows.
  bool open_ai_experts = false;
  bool weight_input = false;

  bool gates_attention = false;  // by a product as wide as the queries; only plans need this
};

/// The one table of model families. docs/models.md says how to add a row.
inline constexpr std::array kFamilies = {
    Family{.name = "mixtral", .types = {"minimax"}, .gguf = {"llama"}},
    Family{.name = "qwen2_moe",
           .gguf = {"qwen2moe"},
           .renormalize = Renormalize::IfAsked,
           .shared_expert = Presence::Required,
           .shared_router = true},
    Family{.name = "qwen3_moe", .gguf = {"qwen3moe"}, .renormalize = Renormalize::IfAskedOrGguf},
    Family{.name = "qwen3_vl_moe", .types = {"qwen3_vl_moe_text"}, .gguf = {"qwen3vlmoe"}},
    Family{.name = "qwen3_next",
           .gguf = {"qwen3next"},
           .renormalize = Renormalize::UnlessDeclined,
           .shared_expert = Presence::Required,
           .shared_router = true,
           .gates_attention = true},
    Family{.name = "qwen3_5_moe",
           .types = {"qwen3_5_moe_text"},
           .gguf = {"qwen35moe"},
           .shared_expert = Presence::Required,
           .shared_router = true,
           .gates_attention = true},
    Family{.name = "olmoe", .gguf = {"olmoe"}, .renormalize = Renormalize::IfAsked},
    Family{.name = "deepseek_v2",
           .gguf = {"deepseek2"},
           .renormalize = Renormalize::Never,
           .scale = RoutingScale{},
           .groups = Groups{1, 1},
           .group_score = GroupScore::Max},
    Family{.name = "deepseek_v3",
           .types = {"deepseek_v32", "kimi_k2", "kimi_k25"},
           .gguf = {"deepseek2"},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{.otherwise = 2.5F},
           .groups = Groups{8, 4},
           .select_bias = Presence::Required},
    Family{.name = "glm4_moe",
           .types = {"glm4_moe_lite", "glm_moe_dsa"},
           .gguf = {"glm4moe", "glm-dsa"},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{.otherwise = std::nullopt},
           .groups = Groups{1, 1},
           .select_bias = Presence::Required},
    Family{.name = "gpt_oss", .gguf = {"gpt-oss"}, .open_ai_experts = true},
    Family{.name = "granitemoe",
           .types = {"granitemoeshared", "granitemoehybrid"},
           .gguf = {"granitemoe", "granitehybrid"}},
    Family{.name = "llama4",
           .types = {"llama4_text"},
           .gguf = {"llama4"},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::Never,
           .shared_expert = Presence::Required,
           .weight_input = true},
    Family{.name = "minimax_m2",
           .gguf = {"minimax-m2"},
           .score = Score::Sigmoid,
           .select_bias = Presence::Required},
    Family{.name = "ernie4_5_moe",
           .gguf = {"ernie4_5-moe"},
           .renormalize_epsilon = 1e-12F,
           .select_bias = Presence::Required},
    Family{.name = "lfm2_moe",
           .gguf = {"lfm2moe"},
           .score = Score::Sigmoid,
           .renormalize = Renormalize::UnlessDeclined,
           .renormalize_epsilon = 1e-6F,
           .scale = RoutingScale{},
           .activation_key = std::nullopt},
    Family{.name = "nemotron_h",
           .gguf = {"nemotron_h_moe"},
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
           .gguf = {"afmoe"},
           .score = Score::Sigmoid,
           .renormalize_epsilon = 1e-20F,
           .scale = RoutingScale{.key = "route_scale"},
           .select_bias = Presence::Required,
           .gates_attention = true},
};

}  // namespace moemesh::io
