#pragma once

#include <optional>
#include <string>
#include <vector>

#include "moemesh/machine.h"
#include "moemesh/mesh.h"
#include "moemesh/model_outline.h"

namespace moemesh {

struct ModelPlanOptions {
  Shape memory;               ///< The bytes that each rank has; this also counts the ranks.
  std::string plan = "auto";  ///< Or "ep" or "tp".
  /// Of the experts. None is Fast where that leaves a third of each rank's memory, else Packed.
  std::optional<Layout> layout = {};
  int64_t context = 4096;  ///< The tokens whose keys and values are kept, in all slots together.
  int64_t slots = 1;       ///< The conversations that share it equally.
  DType cache = DType::Float16;
  Machine machine = {};
};

/// How `moemesh llama` would serve a model: rank 0 runs it, and all ranks share each layer.
struct ModelPlan {
  static constexpr int64_t kPromptTokens = 512;

  std::string name;  ///< "ep" or "tp".
  Layout layout = Layout::Packed;
  Shape expert_bytes;  ///< Of each rank.
  Shape bytes;         ///< The peak of each rank's process.
  bool fits = false;
  int64_t cache_bytes = 0;  ///< With the recurrent states, and each cell counted once.
  int64_t least_ranks = 0;  ///< Of such ranks, on which it fits; 0 if no number is enough.

  struct Speed {
    Estimate token;   ///< To generate one in every slot.
    Estimate prompt;  ///< To read kPromptTokens.
  };
  Speed full;   ///< At the end of the context.
  Speed empty;  ///< At its start.
  std::vector<std::string> warnings;
};

/// Needs no ranks.
MOEMESH_API ModelPlan plan_model(const ModelOutline& model, const ModelPlanOptions& options);

}  // namespace moemesh
