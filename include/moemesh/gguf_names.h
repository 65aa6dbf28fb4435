// What llama.cpp calls a model's tensors. It needs no library, so a host can use it beside c_api.h.
#pragma once

#include <array>
#include <charconv>
#include <string>
#include <string_view>
#include <utility>

#include "moemesh/roles.h"

namespace moemesh::gguf {

inline constexpr std::string_view kLayerPrefix = "blk.";

// The stems outside the layers.
inline constexpr std::string_view kEmbedding = "token_embd";
inline constexpr std::string_view kFinalNorm = "output_norm";
inline constexpr std::string_view kHead = "output";
inline constexpr std::string_view kRopeDivisors = "rope_freqs";

// Attention, and what stands in its place.
inline constexpr std::string_view kAttentionNorm = "attn_norm";
inline constexpr std::string_view kQuery = "attn_q";
inline constexpr std::string_view kKey = "attn_k";
inline constexpr std::string_view kValue = "attn_v";
inline constexpr std::string_view kQueryKeyValue = "attn_qkv";
inline constexpr std::string_view kLatentKeyValue = "attn_kv_a_mqa";
inline constexpr std::string_view kAttentionOutput = "attn_output";
inline constexpr std::string_view kQueryNorm = "attn_q_norm";
inline constexpr std::string_view kKeyNorm = "attn_k_norm";
inline constexpr std::string_view kSinks = "attn_sinks";
inline constexpr std::string_view kNormAfterAttention = "post_attention_norm";
inline constexpr std::string_view kStateSpacePrefix = "ssm_";

// The MoE block. Where there are two stems, architectures differ.
inline constexpr std::string_view kFfnNorm = "ffn_norm";
inline constexpr std::string_view kRouter = "ffn_gate_inp";
inline constexpr std::string_view kSharedRouter = "ffn_gate_inp_shexp";
inline constexpr std::string_view kSelectBias = "exp_probs_b";
inline constexpr std::string_view kTokenExperts = "ffn_gate_tid2eid";
inline constexpr std::string_view kExpertsNorm = "pre_ffw_norm_2";
inline constexpr std::string_view kLatentNorm = "ffn_routed_norm";
inline constexpr std::array<std::string_view, 2> kLatentIn = {"ffn_latent_down", "ffn_routed_down"};
inline constexpr std::array<std::string_view, 2> kLatentOut = {"ffn_latent_up", "ffn_routed_up"};

/// The matrices of a feed-forward network. A file has gate and up, or gate_up, or up alone.
struct FfnStems {
  std::string_view gate;
  std::string_view up;
  std::string_view gate_up;
  std::string_view down;
};

inline constexpr FfnStems kDense = {"ffn_gate", "ffn_up", "", "ffn_down"};
inline constexpr FfnStems kShared = {"ffn_gate_shexp", "ffn_up_shexp", "", "ffn_down_shexp"};
inline constexpr FfnStems kExperts = {"ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps",
                                      "ffn_down_exps"};
/// Every network whose matrices are stacks of experts. GroveMoE has a second one.
inline constexpr std::array<FfnStems, 2> kStackedNetworks = {
    kExperts, FfnStems{"ffn_gate_chexps", "ffn_up_chexps", "", "ffn_down_chexps"}};

/// How slices share each matrix. The ops' rules infer all else, and a stem that is not here is held
/// wherever it is needed.
inline constexpr std::pair<std::string_view, moemesh_role> kRoles[] = {
    {kAttentionOutput, MOEMESH_ROLE_BY_HEAD},
    {"ssm_out", MOEMESH_ROLE_BY_HEAD},
    {kDense.down, MOEMESH_ROLE_BY_WIDTH},
    {kShared.down, MOEMESH_ROLE_BY_WIDTH},
    {kStackedNetworks[0].down, MOEMESH_ROLE_EXPERTS},
    {kStackedNetworks[1].down, MOEMESH_ROLE_EXPERTS},
    {kHead, MOEMESH_ROLE_ROWS},
    {kEmbedding, MOEMESH_ROLE_ROWS},
    {kQuery, MOEMESH_ROLE_ROWS},
    {kKey, MOEMESH_ROLE_ROWS},
    {kValue, MOEMESH_ROLE_ROWS},
    {kQueryKeyValue, MOEMESH_ROLE_ROWS},
    {"attn_q_b", MOEMESH_ROLE_ROWS},
    {"attn_k_b", MOEMESH_ROLE_ROWS},
    {"attn_v_b", MOEMESH_ROLE_ROWS},
    {"attn_kv_b", MOEMESH_ROLE_ROWS},
    {"attn_gate", MOEMESH_ROLE_ROWS},
    {"ssm_in", MOEMESH_ROLE_ROWS},
    {kDense.gate, MOEMESH_ROLE_ROWS},
    {kDense.up, MOEMESH_ROLE_ROWS},
    {kShared.gate, MOEMESH_ROLE_ROWS},
    {kShared.up, MOEMESH_ROLE_ROWS},
};

/// "blk.3.attn_q.weight" is {3, "attn_q", ".weight"}. It views the text that it was read from.
struct Name {
  int layer = -1;  ///< -1 outside the layers
  std::string_view stem;
  std::string_view suffix = ".weight";

  static Name read(std::string_view text) {
    Name name;
    if (text.starts_with(kLayerPrefix)) {
      const char* end = text.data() + text.size();
      int layer = -1;
      const char* dot = std::from_chars(text.data() + kLayerPrefix.size(), end, layer).ptr;
      if (layer >= 0 && dot != end && *dot == '.') {
        name.layer = layer;
        text = {dot + 1, end};
      }
    }
    name.stem = text.substr(0, text.find('.'));
    name.suffix = text.substr(name.stem.size());
    return name;
  }

  [[nodiscard]] std::string text() const {
    std::string whole;
    if (layer >= 0) whole.append(kLayerPrefix).append(std::to_string(layer)).append(".");
    return whole.append(stem).append(suffix);
  }

  /// The tensor of the same layer and suffix with another stem.
  [[nodiscard]] Name with(std::string_view other) const { return {layer, other, suffix}; }

  /// Whether it belongs to experts, also to those of attention.
  [[nodiscard]] bool is_of_experts() const { return stem.ends_with("exps"); }

  [[nodiscard]] moemesh_role role() const {
    for (const auto& [known, role] : kRoles) {
      if (known == stem && suffix == ".weight") return role;
    }
    return is_of_experts() ? MOEMESH_ROLE_ROWS : MOEMESH_ROLE_AS_NEEDED;
  }

  /// The network of stacks that it is a matrix of, if any.
  [[nodiscard]] const FfnStems* stacked_network() const {
    for (const FfnStems& network : kStackedNetworks) {
      for (const std::string_view one : {network.gate, network.up, network.gate_up, network.down}) {
        if (!one.empty() && one == stem) return &network;
      }
    }
    return nullptr;
  }
};

}  // namespace moemesh::gguf
