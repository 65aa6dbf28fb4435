#pragma once

#include <string_view>

#include "lead/cuts.h"
#include "moemesh/model_plan.h"

namespace moemesh::layer {

/// Throws for a name that is no plan.
bool has_whole_experts(std::string_view plan);

/// The slices' shares of one of a layer's stacks.
std::vector<lead::Share> cut_stack(const ExpertWeights& experts, Tensor ExpertWeights::*stack,
                                   bool whole_experts, std::span<const double> portions);

/// The memory of plan_model, without its speeds.
ModelPlan plan_shares(const ModelOutline& model, const ModelPlanOptions& options);

}  // namespace moemesh::layer
