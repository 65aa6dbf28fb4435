#include "api/call.h"

#include "core/check.h"
#include "core/formats.h"
#include "core/mapped_file.h"
#include "core/memory.h"
#include "core/views.h"
#include "dist/state.h"

namespace moemesh::api {
namespace {

/// Of a DistTensor, this rank's ids count.
std::vector<int64_t> tokens_of_each_expert(const Tensor& ids, int64_t experts) {
  const Tensor& own = ids.is_distributed() ? dist::state_of(ids).local : ids;
  const Tensor wide = own.to(Device{}).to(DType::Int64).clone();
  std::vector<int64_t> counts(experts);
  for (const int64_t id : std::span(wide.data<int64_t>(), wide.numel())) {
    if (id >= 0 && id < experts) ++counts[id];
  }
  return counts;
}

bool reaches_host(Device device) {
  return device == Device{} || device_memory(device.backend).reaches_host();
}

}  // namespace

Call::Call(std::string_view op, std::span<const Tensor* const> inputs, std::span<const Out> outs)
    : op_(op),
      inputs_(inputs),
      outs_(outs),
      trace_(op),
      key_{Backend::Cpu, Layout::Strided, inputs[0]->dtype()},
      result_device_(inputs[0]->device()) {
  for (const Tensor* input : inputs) {
    if (device_ == Device{}) device_ = input->device();
    if (input->storage().is_packed()) key_.layout = Layout::Packed;
    if (distributed_ == nullptr && input->is_distributed()) distributed_ = input;
    has_separate_scales_ |= stays_on_cpu(input->dtype());
  }
  key_.backend = device_.backend;
  all_on_cpu_ = device_ == Device{};
}

void Call::require_no_out() const {
  for (const auto& [name, out] : outs_) {
    if (out->defined()) fail("{} cannot be given with a DistTensor input", name);
  }
}

std::string Call::obstacle(bool has_kernel) const {
  if (!has_kernel) return "no kernel for " + describe(key_);
  if (key_.layout == Layout::Packed) return "packed weights stay on the CPU";
  if (has_separate_scales_) return "weights with separate scales stay on the CPU";
  return {};
}

void Call::fall_back(std::string reason) {
  if (!reaches_host(device_)) fail("a queued call cannot fall back to the CPU: {}", reason);
  device_ = {};
  key_.backend = Backend::Cpu;
  if (TraceEvent* event = tracing::current_event()) {
    event->fallback = true;
    event->fallback_reason = std::move(reason);
  }
}

void Call::check_out(size_t index, const meta::Spec& spec) const {
  const auto& [name, out] = outs_[index];
  if (!spec.present) fail("{} must be none, since this call has no such result", name);
  if (out->is_list() || out->is_distributed()) {
    fail("{} must be one array; got a {}", name, out->is_list() ? "list" : "DistTensor");
  }
  if (out->shape() != spec.shape || out->storage() != Storage{spec.dtype} ||
      out->device() != result_device_) {
    fail("{} must be {} {} on {}; got {} on {}", name, dtype_name(spec.dtype),
         shape_text(spec.shape), device_name(result_device_), describe(*out),
         device_name(out->device()));
  }
  if (std::get_deleter<UnmapFile>(out->owner()) != nullptr) {
    fail("{} must be writable; got a view of a mapped file", name);
  }
  if (out->bytes() == nullptr && out->numel() > 0) fail("{} has no data", name);
  if (overlaps_itself(*out) || (out->device() != Device{} && !out->is_contiguous())) {
    fail("{} must {}; got byte strides {} for {}", name,
         out->device() == Device{} ? "not overlap itself" : "be contiguous on a device",
         shape_text(out->byte_strides()), describe(*out));
  }
  for (size_t earlier = 0; earlier < index; ++earlier) {
    if (overlaps(*out, *outs_[earlier].tensor)) {
      fail("{} must not overlap {}", name, outs_[earlier].name);
    }
  }
}

bool Call::kernel_can_write(const Tensor& out) const {
  const auto is_dense = [&] {
    return out.is_contiguous() &&
           reinterpret_cast<uintptr_t>(out.bytes()) % out.storage().cell_bytes() == 0;
  };
  return out.device() == device_ && (strided_outputs_ || is_dense()) && !overlaps(out, inputs_);
}

Outputs Call::allocate(const meta::Specs& specs) {
  Outputs outputs;
  for (size_t index = 0; index < specs.size(); ++index) {
    const meta::Spec& spec = specs[index];
    const Tensor& out = *outs_[index].tensor;
    if (out.defined()) check_out(index, spec);
    if (!spec.present || (out.defined() && kernel_can_write(out))) {
      outputs.push_back(out);
    } else if (out.defined() && device_ == Device{}) {
      if (!stage_) stage_.emplace();
      outputs.push_back(stage_->frame->tensor(spec.shape, spec.dtype));
    } else {
      outputs.push_back(Tensor::empty(spec.shape, spec.dtype, device_));
    }
  }
  return outputs;
}

const Tensor& Call::prepare(const Tensor& input) {
  if (!input.defined() || input.device() == device_) return input;
  return moved_inputs_.emplace_front(input.to(device_));
}

void Call::finish(Outputs& outputs) {
  for (const Tensor* input : inputs_) {
    require_unchanged(input->is_distributed() ? dist::state_of(*input).local : *input);
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    Tensor& output = outputs[index];
    const Tensor& out = *outs_[index].tensor;
    if (!out.defined()) {
      if (output.defined() && output.device() != result_device_) output = output.to(result_device_);
    } else if (output.bytes() != out.bytes() || output.device() != out.device()) {
      overwrite(out, output);
      output = out;
    }
  }
  if (TraceEvent* event = tracing::current_event()) {
    event->backend = device_.backend;
    if (ids_ != nullptr && reaches_host(device_)) {
      const int64_t own_copies = event->host_copy_bytes;  // An untraced call makes only these.
      event->expert_tokens = tokens_of_each_expert(*ids_, stack_->size(0));
      event->host_copy_bytes = own_copies;
    }
  }
  trace_.commit();
}

void require_local(std::string_view op, std::initializer_list<const Tensor*> inputs) {
  for (const Tensor* input : inputs) {
    if (input->is_distributed()) fail("{}: takes no DistTensor; got {}", op, describe(*input));
  }
}

void rethrow_naming(std::string_view op) {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    const std::string prefix = fmt::format("{}: ", op);
    fail("{}{}", std::string_view(error.what()).starts_with(prefix) ? "" : prefix, error.what());
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(op, error);
  }
}

}  // namespace moemesh::api
