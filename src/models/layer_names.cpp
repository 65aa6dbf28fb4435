#include "models/layer_names.h"

namespace moemesh::io {

const LayerNames& safetensors_names() {
  static const LayerNames names = {
      .stems = {"model.layers.", "model.language_model.layers.", "language_model.model.layers.",
                "language_model.model.blocks.", "language_model.layers.", "backbone.layers.",
                "layers."},
      .blocks = {"mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", ""},
      .router = {"gate.weight", "router.weight", "router.layer.weight", "router.gate.weight"},
      .logit_bias = {"router.bias"},
      .select_bias = {"gate.e_score_correction_bias", "e_score_correction_bias", "expert_bias",
                      "moe_statics.e_score_correction_bias",
                      "gate.moe_statics.e_score_correction_bias"},
      .experts = {.gate = {"experts.#.gate_proj.weight", "experts.#.w1.weight"},
                  .up = {"experts.#.up_proj.weight", "experts.#.w3.weight", "experts.up_proj"},
                  .gate_up = {"experts.gate_up_proj", "input_linear.weight"},
                  .down = {"experts.#.down_proj.weight", "experts.#.w2.weight", "experts.down_proj",
                           "output_linear.weight"}},
      .expert_biases = {.gate = {},
                        .up = {},
                        .gate_up = {"experts.gate_up_proj_bias"},
                        .down = {"experts.down_proj_bias"}},
      .shared = {.gate = {"shared_experts.gate_proj.weight", "shared_expert.gate_proj.weight"},
                 .up = {"shared_experts.up_proj.weight", "shared_expert.up_proj.weight"},
                 .gate_up = {"shared_mlp.input_linear.weight"},
                 .down = {"shared_experts.down_proj.weight", "shared_expert.down_proj.weight",
                          "shared_mlp.output_linear.weight"}},
      .shared_router = {"shared_expert_gate.weight"},
      .latent_in = {"fc1_latent_proj.weight"},
      .latent_out = {"fc2_latent_proj.weight"},
      .keys = {.num_experts = {"num_local_experts", "n_routed_experts", "moe_num_experts",
                               "num_experts"},
               .top_k = {"num_experts_per_tok", "moe_k", "experts_per_token"},
               .hidden_size = {"hidden_size"},
               .expert_width = {"moe_intermediate_size", "intermediate_size"},
               .shared_expert = {"shared_expert_intermediate_size", "n_shared_experts",
                                 "shared_intermediate_size", "moe_num_shared_experts",
                                 "num_shared_experts"}},
  };
  return names;
}

const LayerNames& gguf_names() {
  static const LayerNames names = {
      .stems = {"blk."},
      .blocks = {""},
      .router = {"ffn_gate_inp.weight"},
      .logit_bias = {"ffn_gate_inp.bias"},
      .select_bias = {"exp_probs_b.bias", "exp_probs_b"},
      .experts = {.gate = {"ffn_gate_exps.weight", "ffn_gate.#.weight"},
                  .up = {"ffn_up_exps.weight", "ffn_up.#.weight"},
                  .gate_up = {"ffn_gate_up_exps.weight"},
                  .down = {"ffn_down_exps.weight", "ffn_down.#.weight"}},
      .expert_biases = {.gate = {"ffn_gate_exps.bias"},
                        .up = {"ffn_up_exps.bias"},
                        .gate_up = {"ffn_gate_up_exps.bias"},
                        .down = {"ffn_down_exps.bias"}},
      .shared = {.gate = {"ffn_gate_shexp.weight"},
                 .up = {"ffn_up_shexp.weight"},
                 .gate_up = {},
                 .down = {"ffn_down_shexp.weight"}},
      .shared_router = {"ffn_gate_inp_shexp.weight"},
      .latent_in = {"ffn_latent_down.weight"},
      .latent_out = {"ffn_latent_up.weight"},
      .keys = {.num_experts = {"expert_count"},
               .top_k = {"expert_used_count"},
               .hidden_size = {"embedding_length"},
               .expert_width = {"expert_feed_forward_length"},
               .shared_expert = {"expert_shared_count"}},
  };
  return names;
}

}  // namespace moemesh::io
