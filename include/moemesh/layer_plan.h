#pragma once

#include <string>
#include <vector>

#include "moemesh/export.h"
#include "moemesh/layer.h"
#include "moemesh/mesh.h"
#include "moemesh/spmd.h"

namespace moemesh {

struct LayerPlanOptions {
  std::string plan = "auto";  ///< As in LoadOptions.
  int64_t tokens = 128;
  DType x_dtype = DType::Float32;
  Machine machine = {};
};

/// How a layer would lie on a mesh, and what one call with a plain x would send.
struct LayerPlan {
  std::vector<std::string> roles;   ///< For each mesh dim: "ep", "ep-a2a", "tp" or "dp".
  std::vector<SpmdTensor> weights;  ///< `local_bytes` includes separate scales here.
  SpmdTensor x;                     ///< From the caller to the experts.
  /// What the all-to-all is expected to send when each token's experts are uniformly random.
  std::vector<SpmdStep> exchange;
  SpmdTensor y;        ///< From the experts back to the caller.
  Estimate time = {};  ///< Of the routed experts and the traffic, on the busiest rank.

  [[nodiscard]] MOEMESH_API int64_t weight_bytes_per_rank() const;
  [[nodiscard]] MOEMESH_API int64_t bytes_sent_per_rank() const;
};

/// Needs no ranks, and reads no weights.
MOEMESH_API LayerPlan explain_layer(const LayerSpec& spec, const MeshShape& mesh,
                                    const LayerPlanOptions& options = {});

}  // namespace moemesh
