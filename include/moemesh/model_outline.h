#pragma once

#include <cstdint>
#include <string>
#include <string_view>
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
  Weights others;    ///< What else a token meets: attention, routers, dense and shared networks.
  Weights repeated;  ///< Those of the others that every slice reads whole, such as the routers.

  /// A table that llama.cpp fills as a conversation grows. A layer may have several.
  struct Cache {
    int64_t values = 0;  ///< Of one cell.
    int64_t work = 0;    ///< The multiply-adds of one token with one cell.
    int64_t heads = 1;   ///< The parts into which a cell can be cut.
    int64_t window = 0;  ///< The last tokens that it needs; 0 for all.
    int64_t stride = 1;  ///< The tokens to a cell.
  };
  std::vector<Cache> caches;
  int64_t state_values = 0;  ///< The floats that all recurrent layers keep for a conversation.

  std::vector<std::string> warnings;  ///< Of sizes that rest on a guess.
};

/// `path` is a config.json, or what Checkpoint::open takes. Of GGUF files only the headers need
/// be there. `format` is a weight format, or one of llama-quantize's mixes, such as Q4_K_M.
MOEMESH_API ModelOutline outline_model(const std::string& path, std::string_view format = {});

/// Throws unless outline_model takes that format.
MOEMESH_API void check_model_format(std::string_view format);

}  // namespace moemesh
