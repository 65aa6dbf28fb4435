// A model's experts, reserved on the slices before any is loaded.
#pragma once

#include <memory>
#include <vector>

#include "layer/model_plan.h"
#include "lead/spread.h"

namespace moemesh::layer {

struct SpreadExperts {
  std::shared_ptr<lead::Spread> gate, up, down;
};

/// Plans for the memory that the ranks have now; `options.memory` is not read.
std::pair<ModelPlan, std::vector<SpreadExperts>> spread_experts(const ModelOutline& model,
                                                                ModelPlanOptions options);

}  // namespace moemesh::layer
