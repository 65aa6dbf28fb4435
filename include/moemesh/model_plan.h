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
  int64_t context = 4096;  ///< The tokens whose keys and values are kept.
  Machine machine = {};
};

/// How `moemesh llama` would serve a model: rank 0 runs it, and all ranks share its experts.
struct ModelPlan {
  static constexpr int64_t kPromptTokens = 512;

  Shape mesh;        ///< The ranks along ep, and along tp.
  std::string name;  ///< "ep", "tp", or as in "ep=2,tp=2".
  Layout layout = Layout::Packed;
  Shape expert_bytes;  ///< Of each rank.
  Shape bytes;         ///< The peak of each rank's process.
  bool fits = false;
  Estimate token;   ///< To generate one, while the context is short.
  Estimate prompt;  ///< To read kPromptTokens.
  std::vector<std::string> warnings;
};

/// The fastest plan that fits, or else the one that comes nearest. Needs no ranks.
MOEMESH_API ModelPlan plan_model(const ModelOutline& model, const ModelPlanOptions& options);

}  // namespace moemesh
