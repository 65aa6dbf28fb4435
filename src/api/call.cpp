#include "api/call.h"

#include <algorithm>

#include "api/device_call.h"
#include "api/session.h"
#include "core/check.h"
#include "core/tracing.h"
#include "dist/step.h"

namespace moemesh::api {
namespace {

/// Of a DistTensor, this rank's ids count.
void trace_experts(TraceEvent& event, const Tensor& ids, const Tensor& stack) {
  const Tensor& own = ids.is_distributed() ? dist::state_of(ids).local : ids;
  if (!reaches_host(own.device()) || !reaches_host(stack.device())) return;
  const int64_t own_copies = event.host_copy_bytes;  // An untraced call makes only these.
  const Tensor wide = own.to(Device{}).to(DType::Int64).clone();
  event.host_copy_bytes = own_copies;
  event.expert_tokens.resize(stack.size(0));
  for (const int64_t id : std::span(wide.data<int64_t>(), wide.numel())) {
    if (id >= 0 && id < stack.size(0)) ++event.expert_tokens[id];
  }
}

void run_now(const OpType& op, Arguments arguments, std::span<Tensor> results) {
  const tracing::Scope trace(op.name);
  const auto inputs = arguments.tensors.first(op.inputs.size());
  const auto lead = std::ranges::find_if(inputs, &Tensor::is_distributed);
  if (lead == inputs.end()) {
    Session().run_op(op, arguments, results);
  } else {
    dist::in_step(dist::state_of(**lead).mesh.ranks(), op.name, [&] {
      for (size_t input = 0; input < inputs.size(); ++input) {
        refresh_kept_sum(op.name, op.inputs[input].name, *inputs[input]);
      }
      Session().run_op(op, arguments, results);
    });
  }
  TraceEvent* event = tracing::current_event();
  if (event != nullptr && op.ids >= 0) trace_experts(*event, *inputs[op.ids], *inputs[op.stack]);
  trace.commit();
}

}  // namespace

void call(int op_number, Arguments arguments, std::span<Tensor> results) {
  const OpType& op = op_types()[op_number];
  try {
    if (Recording* recording = Recording::current()) {
      std::ranges::copy(static_cast<Recorder*>(recording)->call(op, arguments), results.begin());
    } else {
      run_now(op, arguments, results);
    }
  } catch (const std::exception&) {
    rethrow_naming(op.name);
  }
  for (size_t output = 0; output < results.size(); ++output) {
    const Tensor& out = *arguments.tensors[op.inputs.size() + output];
    if (out.defined()) results[output] = out;
  }
}

void require_local(std::string_view op, std::initializer_list<const Tensor*> inputs) {
  for (const Tensor* input : inputs) {
    if (input->is_distributed()) fail("{}: takes no DistTensor; got {}", op, describe(*input));
  }
}

}  // namespace moemesh::api
