#include "api/whole_nodes.h"

#include <algorithm>

#include "api/device_call.h"
#include "api/dist_call.h"
#include "api/session.h"
#include "core/check.h"
#include "core/memory.h"
#include "core/tracing.h"
#include "dist/copies.h"
#include "dist/kept_sum.h"
#include "dist/reshard.h"

namespace moemesh::api {

using program::Node;

WholeNodes::WholeNodes(Session& session, const program::Program& program, RunMemory& memory,
                       std::span<const Tensor* const> placed)
    : session_(session),
      program_(program),
      memory_(memory),
      placed_(placed.begin(), placed.end()),
      lineages_(program.meshes.size()) {
  for (const Tensor* tensor : placed) {
    const dist::State& state = dist::state_of(*tensor);
    uint64_t& lineage =
        lineages_[std::ranges::find(program.meshes, state.mesh) - program.meshes.begin()];
    lineage = dist::mix(lineage + 1, state.lineage.fingerprint);
  }
}

WholeNodes::Tensors WholeNodes::tensors_of(const std::vector<program::Value>& values) const {
  Tensors tensors;
  for (const program::Value& value : values) tensors.push_back(memory_.tensor(value));
  return tensors;
}

uint64_t WholeNodes::fingerprint_of(int mesh, uint64_t of_ops) const {
  return dist::mix(lineages_[mesh], of_ops);
}

Tensor WholeNodes::whole_of(const program::Placed& placed, Tensor piece) const {
  const ProcessMesh& mesh = program_.meshes[placed.mesh];
  return dist::make_tensor(placed.shape, placed.dtype,
                           {mesh,
                            placed.placements,
                            mesh.coordinate(rank()),
                            std::move(piece),
                            {placed.last_op, fingerprint_of(placed.mesh, placed.fingerprint)},
                            placed.own_scales});
}

void WholeNodes::run(const Node& node) try {
  // Products and the nodes of slices are always staged.
  const auto run_whole = [&](const auto& work) {
    if constexpr (requires { this->run(node, work); }) this->run(node, work);
  };
  std::visit(run_whole, node.work);
} catch (const std::exception&) {
  rethrow_naming(node.name);
}

void WholeNodes::run(const Node& node, const program::Compute& work) {
  const OpType& op = op_types()[work.op];
  Tensors tensors = tensors_of(node.inputs);
  for (const program::Value& output : node.outputs) tensors.push_back(memory_.tensor(output));
  const auto run_kernel = [&](Arguments arguments) {
    session_.run_kernel(op, arguments, work.arithmetic);
  };
  if (!work.exchange) return call_on_device(op, std::move(tensors), work.attributes, run_kernel);
  const program::Meeting& meeting = work.exchange->meeting;
  const DistCall call(op, *work.exchange, program_.meshes[meeting.mesh],
                      fingerprint_of(meeting.mesh, meeting.fingerprint), work.arithmetic,
                      run_kernel);
  op.dist_kernel(call, ArgumentList(tensors, work.attributes));
}

void WholeNodes::run(const Node& node, const program::Copy& /*work*/) {
  overwrite(memory_.tensor(node.outputs[0]), memory_.tensor(node.inputs[0]));
}

void WholeNodes::run(const Node& node, const program::Settle& work) {
  Tensors arrays = tensors_of(node.inputs);
  const uint64_t values = dist::settle_rounding(node.name, program_.meshes[work.mesh], arrays);
  lineages_[work.mesh] = fingerprint_of(work.mesh, values);
  for (size_t index = 0; index < arrays.size(); ++index)
    memory_.receive(node.outputs[index], arrays[index]);
}

void WholeNodes::run(const Node& node, const program::Choose& work) {
  Tensors own = tensors_of(node.outputs);
  std::erase_if(own, [](const Tensor& result) { return !result.defined(); });
  Tensors chosen = own;
  const auto& [mesh, detail, fingerprint] = work.meeting;
  dist::settle_choices({node.name, detail, fingerprint_of(mesh, fingerprint)},
                       program_.meshes[mesh], work.mesh_dims, chosen);
  for (size_t index = 0; index < own.size(); ++index) {
    if (chosen[index].bytes() != own[index].bytes()) overwrite(own[index], chosen[index]);
  }
}

void WholeNodes::run(const Node& node, const program::Join& work) {
  const program::Placed& whole = work.whole;
  const DistTensor joined = from_local(memory_.tensor(node.inputs[0]), program_.meshes[whole.mesh],
                                       whole.placements, whole.shape);
  lineages_[whole.mesh] = fingerprint_of(whole.mesh, joined.state().lineage.fingerprint);
  memory_.receive(node.outputs[0], joined.local());
}

void WholeNodes::run(const Node& node, const program::Reshard& work) {
  if (node.outputs.empty()) {
    return dist::trace_reshard(work.argument, work.from.placements, work.steps.back().to, 0);
  }
  DistTensor source = whole_of(work.from, memory_.tensor(node.inputs[0]));
  if (work.dequantizes) source = dequantize(source);
  memory_.receive(node.outputs[0], dist::run_reshard(node.name, work.argument, source, work.steps));
}

Tensor WholeNodes::tensor_of(const program::Result& result) const {
  if (!result.placed) return memory_.tensor(result.value);
  return whole_of(*result.placed, memory_.tensor(result.value));
}

void WholeNodes::finish(std::span<Tensor> results) {
  for (size_t index = 0; index < results.size(); ++index) {
    results[index] = tensor_of(program_.results[index]);
  }
  for (const auto& [argument, sum] : program_.kept_sums) {
    dist::keep_sum(*placed_[argument], sum.placed->placements, memory_.tensor(sum.value));
  }
  if (!program_.replicates) return;
  if (TraceEvent* event = tracing::current_event()) event->replicated = true;
}

}  // namespace moemesh::api
