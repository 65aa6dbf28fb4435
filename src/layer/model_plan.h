#pragma once

#include "layer/plan.h"
#include "moemesh/model_plan.h"

namespace moemesh::layer {

/// Of the two dims of ModelPlan::mesh.
inline Roles serving_roles() { return {Role::Experts, Role::Width}; }

/// The most bytes of weights that travel at once as a model loads.
inline constexpr int64_t kLoadingBytes = 4 << 20;

/// plan_model without its warnings about other plans and other numbers of ranks.
ModelPlan best_plan(const ModelOutline& model, const ModelPlanOptions& options);

}  // namespace moemesh::layer
