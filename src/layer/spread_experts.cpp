#include "layer/spread_experts.h"

#include <algorithm>

#include "core/check.h"

namespace moemesh::layer {
namespace {

void check_outlines(const ExpertWeights& experts) {
  const auto& [gate, up, down] = experts;
  const bool is_ffn = up.ndim() == 3 && down.shape() == Shape{up.size(0), up.size(2), up.size(1)};
  if (up.ndim() != 3 || up.numel() == 0 || (down.defined() && !is_ffn) ||
      (gate.defined() && (!is_ffn || gate.shape() != up.shape()))) {
    fail(
        "spread: expected gate and up [E, I, H] with down [E, H, I], or up alone; got {}, {} and "
        "{}",
        describe(gate), describe(up), describe(down));
  }
}

}  // namespace

std::pair<ModelPlan, std::vector<SpreadExperts>> spread_experts(const ModelOutline& model,
                                                                ModelPlanOptions options) {
  std::ranges::for_each(model.experts, check_outlines);
  const std::shared_ptr<lead::Job> job = lead::lead();
  options.memory = job->memory_of_ranks();
  const ModelPlan plan = plan_shares(model, options);
  for (int rank = 0; rank < job->ranks(); ++rank) {
    // The system grants any pages, and kills the process when it touches too many.
    if (plan.expert_bytes[rank] <= options.memory[rank]) continue;
    throw OutOfMemory(plan.expert_bytes[rank],
                      fmt::format("the experts of rank {}, which has {} MiB free", rank,
                                  options.memory[rank] >> 20));
  }
  const bool whole_experts = has_whole_experts(options.plan);
  std::vector<SpreadExperts> layers;
  for (const ExpertWeights& experts : model.experts) {
    const auto spread = [&](Tensor ExpertWeights::*stack) -> std::shared_ptr<lead::Spread> {
      const Tensor& like = experts.*stack;
      if (!like.defined()) return nullptr;
      const lead::SpreadOptions asked{MOEMESH_ROLE_ROWS, plan.layout, whole_experts};
      auto made = std::make_shared<lead::Spread>(
          job, Tensor::view(nullptr, like.shape(), like.dtype()), asked);
      made->place(cut_stack(experts, stack, whole_experts, job->portions));
      return made;
    };
    layers.push_back(
        {spread(&ExpertWeights::gate), spread(&ExpertWeights::up), spread(&ExpertWeights::down)});
  }
  return {plan, std::move(layers)};
}

}  // namespace moemesh::layer
