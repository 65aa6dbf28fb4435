// Plans the nodes that carry values between slices.
#pragma once

#include <span>

#include "dist/link.h"
#include "program/program.h"
#include "workers/plan.h"

namespace moemesh::api {

/// `tensors` are the node's inputs, and then its outputs. Returns false for any other node.
bool plan_slice_node(workers::Plan& plan, const program::Node& node,
                     std::span<const Tensor> tensors, dist::Link* link);

/// After a run has failed, makes the exchanges that it did not reach, with zeros. The other ranks
/// then end their runs in step.
void finish_exchanges(const program::Program& program, dist::Link& link);

}  // namespace moemesh::api
