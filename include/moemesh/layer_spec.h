#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "moemesh/checkpoint.h"
#include "moemesh/export.h"
#include "moemesh/op_options.h"
#include "moemesh/tensor.h"
#include "moemesh/weights.h"

namespace moemesh {

/// Everything that defines one MoE block. Tensors that a model lacks are left undefined.
struct MOEMESH_API LayerSpec {
  std::string family;  ///< One of model_families(), if a checkpoint gave the layer.
  int layer = 0;       ///< The model's own number.

  Tensor router;  ///< [E, H]
  int64_t top_k = 1;
  RoutingOptions routing;

  ExpertWeights experts;
  ExpertOptions expert_options;
  bool weight_input = false;  ///< As in moe_experts.

  /// The expert that every token uses, with a first dim of 1. It has the routed experts'
  /// activation, and no biases.
  ExpertWeights shared;
  /// [1, H]: the shared expert's output is multiplied by sigmoid(x times this).
  Tensor shared_router;

  /// [L, H] and [H, L]: projections around routed experts that work in a narrower space.
  Tensor latent_in;
  Tensor latent_out;

  /// [1] each: for the shared expert, what expert_options' scales are for the routed ones.
  Tensor shared_gate_scale;
  Tensor shared_up_scale;
  Tensor shared_down_scale;

  /// Of all the tensors of the checkpoint that gave the layer.
  int64_t model_bytes = 0;

  /// The shared expert's clamp, where it is not that of the routed ones. Infinity is none.
  std::optional<float> shared_clamp;

  /// Weights of RMS norms: [H] on the router's input, [H] on the routed experts' input, and [L] on
  /// their sum, before latent_out.
  Tensor router_norm;
  Tensor experts_norm;
  Tensor latent_norm;
  float norm_epsilon = 1e-6F;

  /// Integers [vocabulary, K]: each token id's experts. The router then only gives their weights.
  Tensor token_experts;

  /// What the checkpoint calls the tensors of the block, as in Checkpoint::weight_names().
  std::vector<std::string> stored_names;
  /// A tensor of an adapter in the checkpoint's folder that changes the block. MoeLayer refuses it.
  std::string adapted_by;

  [[nodiscard]] int64_t hidden_size() const { return router.size(1); }
  [[nodiscard]] int64_t num_experts() const { return router.size(0); }
  [[nodiscard]] int64_t expert_width() const { return experts.up.size(1); }
  /// The bytes of all the tensors.
  [[nodiscard]] int64_t nbytes() const;
};

/// The names of the model families that describe_layer() knows.
MOEMESH_API std::vector<std::string> model_families();

/// The model's own numbers of its MoE layers. Throws for an unknown family.
MOEMESH_API std::vector<int> moe_layers(const Checkpoint& checkpoint);

/// One layer as views of the mapped files, checked against the config. Reads no weights.
MOEMESH_API LayerSpec describe_layer(const Checkpoint& checkpoint, int layer);

}  // namespace moemesh
