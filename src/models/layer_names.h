#pragma once

#include <string_view>
#include <vector>

namespace moemesh::io {

using Spellings = std::vector<std::string_view>;

/// A feed-forward network's matrices. "#" stands for an expert's number.
struct FfnNames {
  Spellings gate;
  Spellings up;
  Spellings gate_up;  // both in one tensor
  Spellings down;
};

/// The settings that families spell differently.
struct KeyNames {
  Spellings num_experts;
  Spellings top_k;
  Spellings hidden_size;
  Spellings expert_width;
  Spellings latent_size;
  Spellings norm_epsilon;
  Spellings situ_gate_limit;
  Spellings situ_up_limit;
  Spellings shared_expert;  // a count or a width: 0 means that there is none
};

/// What a container calls the tensors of an MoE block, in any family. A full name is a stem, the
/// layer's number and a dot, a block, and one of the spellings. The first of each is the usual one.
struct LayerNames {
  Spellings stems;
  Spellings blocks;
  Spellings router;
  Spellings logit_bias;
  Spellings select_bias;
  FfnNames experts;
  FfnNames expert_biases;
  FfnNames shared;
  Spellings shared_router;
  Spellings latent_in;
  Spellings latent_out;
  Spellings latent_norm;
  Spellings router_norm;
  Spellings experts_norm;
  Spellings expert_factors;  // what GGUF holds as the scales of down
  Spellings token_experts;
  Spellings dense_ffn;  // modules, not tensors
  KeyNames keys;
};

const LayerNames& safetensors_names();
const LayerNames& gguf_names();

}  // namespace moemesh::io
