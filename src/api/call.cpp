#include "api/call.h"

#include "core/check.h"
#include "core/formats.h"

namespace moemesh::api {

Call::Call(std::string_view op, std::initializer_list<const Tensor*> inputs)
    : op_(op),
      trace_(op),
      key_{Backend::Cpu, Layout::Strided, (*inputs.begin())->dtype()},
      result_device_((*inputs.begin())->device()) {
  for (const Tensor* input : inputs) {
    if (device_ == Device{}) device_ = input->device();
    if (input->layout() == Layout::Packed) key_.layout = Layout::Packed;
    distributed_ |= input->is_distributed();
    has_separate_scales_ |= format_of(input->dtype()).kind == FormatKind::ScalesApart;
  }
  key_.backend = device_.backend;
}

std::string Call::obstacle(bool has_kernel) const {
  if (!has_kernel) return "no kernel for " + describe(key_);
  if (key_.layout == Layout::Packed) return "packed weights stay on the CPU";
  if (has_separate_scales_) return "weights with separate scales stay on the CPU";
  return {};
}

void Call::fall_back(std::string reason) {
  device_ = {};
  key_.backend = Backend::Cpu;
  if (TraceEvent* event = tracing::current_event()) {
    event->fallback = true;
    event->fallback_reason = std::move(reason);
  }
}

void Call::fail_without_kernel() const { fail("there is no kernel for {}", describe(key_)); }

std::vector<Tensor> Call::allocate(const meta::Specs& specs) const {
  std::vector<Tensor> outputs;
  outputs.reserve(specs.size());
  for (const meta::Spec& spec : specs) {
    outputs.push_back(Tensor::empty(spec.shape, spec.dtype, device_));
  }
  return outputs;
}

const Tensor& Call::prepare(const Tensor& input) {
  if (!input.defined() || input.device() == device_) return input;
  return moved_inputs_.emplace_front(input.to(device_));
}

void Call::finish(std::vector<Tensor>& outputs) {
  for (Tensor& output : outputs) {
    if (output.device() != result_device_) output = output.to(result_device_);
  }
  if (TraceEvent* event = tracing::current_event()) event->backend = device_.backend;
  trace_.commit();
}

void require_local(std::string_view op, std::initializer_list<const Tensor*> inputs) {
  for (const Tensor* input : inputs) {
    if (input->is_distributed()) fail("{}: takes no DistTensor; got {}", op, describe(*input));
  }
}

void rethrow_naming(std::string_view op, const InvalidArgument& error) {
  const std::string prefix = fmt::format("{}: ", op);
  fail("{}{}", std::string_view(error.what()).starts_with(prefix) ? "" : prefix, error.what());
}

}  // namespace moemesh::api
