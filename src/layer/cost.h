// The one model of time, for explain_layer, plan="auto" and plan_model.
#pragma once

#include "layer/plan.h"
#include "moemesh/machine.h"

namespace moemesh::layer {

void check_machine(std::string_view function, const Machine& machine);

/// Of a kernel, which reads as it computes.
Estimate work_cost(double flops, double bytes, const Machine& machine);

/// Of a rank that sends or receives `bytes` in `messages`, and waits for `hops` to arrive in turn.
Estimate traffic_cost(double bytes, double messages, double hops, const Machine& machine);

/// Of the busiest among the ranks that each hold `width` of `count` routed experts, when each
/// token's are uniformly random.
Estimate share_cost(const ExpertWeights& experts, int64_t top_k, double tokens, int64_t count,
                    int64_t width, const Machine& machine);

/// The same on a mesh.
Estimate experts_cost(const ExpertWeights& experts, int64_t top_k, int64_t tokens,
                      const Shape& mesh, const Roles& roles, const Machine& machine);

}  // namespace moemesh::layer
