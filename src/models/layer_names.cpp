#include "models/layer_names.h"

#include <deque>
#include <string>

#include "moemesh/gguf_names.h"

namespace moemesh::io {

const LayerNames& safetensors_names() {
  static const LayerNames names = {
      .stems = {"model.layers.", "model.language_model.layers.", "language_model.model.layers.",
                "language_model.model.blocks.", "language_model.layers.", "backbone.layers.",
                "layers."},
      .blocks = {"mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "ffn.", "moe.", ""},
      .router = {"gate.weight", "router.weight", "router.layer.weight", "router.gate.weight",
                 "router.proj.weight"},
      .logit_bias = {"router.bias"},
      .select_bias = {"gate.e_score_correction_bias", "e_score_correction_bias", "expert_bias",
                      "moe_statics.e_score_correction_bias",
                      "gate.moe_statics.e_score_correction_bias", "router_bias", "gate.bias"},
      .experts = {.gate = {"experts.#.gate_proj.weight", "experts.#.w1.weight",
                           "moe.gate_proj.weight"},
                  .up = {"experts.#.up_proj.weight", "experts.#.w3.weight", "experts.up_proj",
                         "moe.up_proj.weight"},
                  .gate_up = {"experts.gate_up_proj", "input_linear.weight"},
                  .down = {"experts.#.down_proj.weight", "experts.#.w2.weight", "experts.down_proj",
                           "output_linear.weight", "moe.down_proj.weight"}},
      .expert_biases = {.gate = {},
                        .up = {},
                        .gate_up = {"experts.gate_up_proj_bias"},
                        .down = {"experts.down_proj_bias"}},
      .shared = {.gate = {"shared_experts.gate_proj.weight", "shared_expert.gate_proj.weight",
                          "shared_mlp.gate_proj.weight", "share_expert.gate_proj.weight",
                          "shared_experts.w1.weight"},
                 .up = {"shared_experts.up_proj.weight", "shared_expert.up_proj.weight",
                        "shared_mlp.up_proj.weight", "share_expert.up_proj.weight",
                        "shared_experts.w3.weight"},
                 .gate_up = {"shared_mlp.input_linear.weight",
                             "shared_experts.gate_up_proj.weight"},
                 .down = {"shared_experts.down_proj.weight", "shared_expert.down_proj.weight",
                          "shared_mlp.output_linear.weight", "shared_mlp.down_proj.weight",
                          "share_expert.down_proj.weight", "shared_experts.w2.weight"}},
      .shared_router = {"shared_expert_gate.weight"},
      .latent_in = {"fc1_latent_proj.weight", "routed_expert_down_proj.weight"},
      .latent_out = {"fc2_latent_proj.weight", "routed_expert_up_proj.weight"},
      .latent_norm = {"routed_expert_norm.weight"},
      .router_norm = {"router.scale"},
      .experts_norm = {"pre_feedforward_layernorm_2.weight"},
      .expert_factors = {"router.per_expert_scale"},
      .token_experts = {"gate.tid2eid"},
      .dense_ffn = {"mlp"},
      .keys = {.num_experts = {"num_local_experts", "n_routed_experts", "moe_num_experts",
                               "num_experts"},
               .top_k = {"num_experts_per_tok", "moe_k", "experts_per_token",
                         "num_experts_per_token", "top_k_experts", "moe_top_k"},
               .hidden_size = {"hidden_size"},
               .expert_width = {"moe_intermediate_size", "intermediate_size"},
               .latent_size = {"moe_latent_size", "routed_expert_hidden_size"},
               .norm_epsilon = {"rms_norm_eps"},
               .situ_gate_limit = {"activation_situ_beta"},
               .situ_up_limit = {"activation_situ_linear_beta"},
               .shared_expert = {"shared_expert_intermediate_size", "n_shared_experts",
                                 "shared_intermediate_size", "moe_num_shared_experts",
                                 "num_shared_experts", "share_expert_dim", "share_expert_dims"}},
  };
  return names;
}

const LayerNames& gguf_names() {
  static std::deque<std::string> spelled;
  const auto name = [](std::string_view stem, std::string_view suffix = ".weight") {
    return std::string_view(spelled.emplace_back(gguf::Name{-1, stem, suffix}.text()));
  };
  using gguf::kDense, gguf::kExperts, gguf::kShared;
  static const LayerNames names = {
      .stems = {gguf::kLayerPrefix},
      .blocks = {""},
      .router = {name(gguf::kRouter)},
      .logit_bias = {name(gguf::kRouter, ".bias")},
      .select_bias = {name(gguf::kSelectBias, ".bias"), gguf::kSelectBias},
      .experts = {.gate = {name(kExperts.gate), name(kDense.gate, ".#.weight")},
                  .up = {name(kExperts.up), name(kDense.up, ".#.weight")},
                  .gate_up = {name(kExperts.gate_up)},
                  .down = {name(kExperts.down), name(kDense.down, ".#.weight")}},
      .expert_biases = {.gate = {name(kExperts.gate, ".bias")},
                        .up = {name(kExperts.up, ".bias")},
                        .gate_up = {name(kExperts.gate_up, ".bias")},
                        .down = {name(kExperts.down, ".bias")}},
      .shared = {.gate = {name(kShared.gate)},
                 .up = {name(kShared.up)},
                 .gate_up = {},
                 .down = {name(kShared.down)}},
      .shared_router = {name(gguf::kSharedRouter)},
      .latent_in = {name(gguf::kLatentIn[0]), name(gguf::kLatentIn[1])},
      .latent_out = {name(gguf::kLatentOut[0]), name(gguf::kLatentOut[1])},
      .latent_norm = {name(gguf::kLatentNorm)},
      .router_norm = {name(gguf::kRouter, ".scale")},
      .experts_norm = {name(gguf::kExpertsNorm)},
      .expert_factors = {},
      .token_experts = {name(gguf::kTokenExperts)},
      .dense_ffn = {kDense.gate, kDense.up, kDense.down},
      .keys = {.num_experts = {"expert_count"},
               .top_k = {"expert_used_count"},
               .hidden_size = {"embedding_length"},
               .expert_width = {"expert_feed_forward_length"},
               .latent_size = {"moe_latent_size", "expert_latent_length"},
               .norm_epsilon = {"attention.layer_norm_rms_epsilon"},
               .situ_gate_limit = {"activation.situ_beta"},
               .situ_up_limit = {"activation.situ_linear_beta"},
               .shared_expert = {"expert_shared_count"}},
  };
  return names;
}

}  // namespace moemesh::io
