#include "api/device_call.h"

#include <algorithm>

#include "core/check.h"
#include "core/device_weights.h"
#include "core/memory.h"
#include "core/tracing.h"
#include "core/views.h"

namespace moemesh::api {
namespace {

/// Why the device cannot serve this call, or nothing.
std::string obstacle(const OpType& op, const KernelKey& key, std::span<const Tensor> inputs,
                     Arguments arguments) {
  if (!op.has_kernel(key)) return "no kernel for " + describe(key);
  if (key.layout == Layout::Packed) return "packed weights stay on the CPU";
  for (const Tensor& input : inputs) {
    if (can_leave_cpu(input.dtype())) continue;
    return fmt::format("{} weights stay on the CPU", dtype_name(input.dtype()));
  }
  return op.decline(key, arguments);
}

bool can_device_write(const Tensor& out, std::span<const Tensor> inputs) {
  return out.is_contiguous() &&
         reinterpret_cast<uintptr_t>(out.bytes()) % out.storage().cell_bytes() == 0 &&
         std::ranges::none_of(inputs, [&](const Tensor& input) { return overlaps(out, input); });
}

}  // namespace

bool reaches_host(Device device) {
  return device == Device{} || device_memory(device.backend).reaches_host();
}

void call_on_device(const OpType& op, std::vector<Tensor> tensors,
                    std::span<const int64_t> attributes,
                    const std::function<void(Arguments)>& run_on_cpu) {
  const std::span<Tensor> inputs = std::span(tensors).first(op.inputs.size());
  const std::span<Tensor> outputs = std::span(tensors).subspan(op.inputs.size());
  const ArgumentList arguments(tensors, attributes);
  Device device;
  for (const Tensor& input : inputs) device = device == Device{} ? input.device() : device;
  const KernelKey key = kernel_key(device.backend, inputs);
  TraceEvent* event = tracing::current_event();
  if (std::string reason = device == Device{} ? "" : obstacle(op, key, inputs, arguments);
      !reason.empty()) {
    if (!reaches_host(device)) fail("a queued call cannot fall back to the CPU: {}", reason);
    device = {};
    if (event != nullptr) {
      event->fallback = true;
      event->fallback_reason = std::move(reason);
    }
  }
  if (event != nullptr && device != Device{}) event->backend = device.backend;

  const std::vector<Tensor> targets(outputs.begin(), outputs.end());
  for (Tensor& output : outputs) {
    if (!output.defined()) continue;
    if (output.device() == device && (device == Device{} || can_device_write(output, inputs)))
      continue;
    output = Tensor::empty(output.shape(), output.dtype(), device);
  }
  for (Tensor& input : inputs) {
    if (input.defined()) input = input.to(device);
  }
  device == Device{} ? run_on_cpu(arguments) : op.launch(key, arguments);
  for (size_t index = 0; index < targets.size(); ++index) {
    const Tensor& target = targets[index];
    if (target.defined() && outputs[index].owner() != target.owner())
      overwrite(target, outputs[index]);
  }
}

}  // namespace moemesh::api
