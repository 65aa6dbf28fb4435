#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "moemesh/export.h"
#include "moemesh/weights.h"

namespace moemesh {

/// The sizes of a whole language model, without its values.
struct ModelOutline {
  struct Weights {
    int64_t values = 0;
    int64_t bytes = 0;
  };

  std::string type;
  int64_t layers = 0;
  int64_t hidden_size = 0;
  int64_t vocabulary = 0;
  int64_t top_k = 1;

  /// The routed experts of each layer that has them; they need have no data. A stack that belongs
  /// to no feed-forward network stands alone, as `up`.
  std::vector<ExpertWeights> experts;
  Weights embedding;
  Weights head;
  Weights others;  ///< What else a token meets: attention, routers, dense and shared networks.

  // Sums over the layers with softmax attention.
  int64_t cached_values = 0;    ///< The keys and values of one token.
  int64_t attention_width = 0;  ///< The values of all heads.

  /// Whether `others` rests on a guess at a kind of attention that only the files would show.
  bool others_are_rough = false;
};

/// `path` is a config.json, or what Checkpoint::open takes. Of GGUF files only the headers need
/// be there. A `format` stands for the weights that llama-quantize would make, without its mixes.
MOEMESH_API ModelOutline outline_model(const std::string& path, std::optional<DType> format = {});

}  // namespace moemesh
