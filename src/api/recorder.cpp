#include "api/recorder.h"

#include <algorithm>

#include "core/check.h"
#include "core/formats.h"
#include "core/row_copy.h"
#include "core/views.h"
#include "program/simplify.h"

namespace moemesh::api {
namespace {

using program::Buffer;
using program::kNone;

void check_out(std::string_view name, const Tensor& out, const meta::Spec& spec, Device device) {
  if (!spec.present) fail("{} must be none, since this call has no such result", name);
  if (out.is_list() || out.is_distributed()) {
    fail("{} must be one array; got a {}", name, out.is_list() ? "list" : "DistTensor");
  }
  // What else the block does with such an array would happen once, and before the op has run.
  if (!out.is_placeholder()) {
    fail("{} must be an argument of the recorded block, or a result of one of its ops", name);
  }
  if (out.shape() != spec.shape || out.storage() != Storage{spec.dtype} || out.device() != device) {
    fail("{} must be {} {} on {}; got {} on {}", name, dtype_name(spec.dtype),
         shape_text(spec.shape), device_name(device), describe(out), device_name(out.device()));
  }
  if (overlaps_itself(out) || (device != Device{} && !out.is_contiguous())) {
    fail("{} must {}; got byte strides {} for {}", name,
         device == Device{} ? "not overlap itself" : "be contiguous on a device",
         shape_text(out.byte_strides()), describe(out));
  }
}

bool is_on_cpu(const Tensor& tensor) { return tensor.device() == Device{}; }

}  // namespace

void require_apart(const OpType& op, const program::Sharing& sharing,
                   const std::vector<program::Value>& outputs) {
  for (size_t later = 1; later < outputs.size(); ++later) {
    for (size_t earlier = 0; earlier < later; ++earlier) {
      if (!sharing.may_overlap(outputs[later], outputs[earlier])) continue;
      fail("{} must not overlap {}", op.outputs[later].as_out, op.outputs[earlier].as_out);
    }
  }
}

Address<> Recorder::add_buffer(Buffer buffer, const Tensor& leaf) {
  buffer.device = leaf.device();
  std::tie(buffer.begin, buffer.end) = spanned_bytes(leaf);
  program_.buffers.push_back(std::move(buffer));
  return {&slots_->emplace_back(Slot{nullptr, static_cast<int32_t>(slots_->size())})};
}

program::Value Recorder::value_of(const Tensor& tensor) {
  return program::value_of(tensor, [this](const Tensor& leaf) {
    if (leaf.owner() == slots_) return Indirect::address_of(leaf);
    Words words{reinterpret_cast<intptr_t>(leaf.bytes()),
                static_cast<int64_t>(leaf.device().backend), leaf.device().index,
                spanned_bytes(leaf).first, spanned_bytes(leaf).second};
    const auto [known, is_new] =
        buffer_of_constant_.emplace(std::move(words), static_cast<int>(slots_->size()));
    if (!is_new) return Address<>{&(*slots_)[known->second]};
    constant_buffers_.push_back(known->second);
    recorded_.constants.push_back(leaf);
    return add_buffer({Buffer::Kind::Given}, leaf);
  });
}

std::vector<program::Value> Recorder::values_of(std::span<const Tensor> tensors) {
  std::vector<Value> values;
  for (const Tensor& tensor : tensors) values.push_back(value_of(tensor));
  return values;
}

Tensor Recorder::placeholder(const Value& value) const {
  return program::tensor_of(value, [this](const Value& view) {
    return Indirect::at(
        {&(*slots_)[view.buffer], view.offset},
        program::strided_view(view, nullptr, program_.buffers[view.buffer].device, slots_));
  });
}

Tensor Recorder::argument(const Tensor& example, bool keeps_origin) {
  if (example.is_distributed()) return placed_argument(example, keeps_origin);
  return placeholder(program::value_of(example, [this](const Tensor& leaf) {
    program_.given.push_back(static_cast<int>(slots_->size()));
    return add_buffer({Buffer::Kind::Given}, leaf);
  }));
}

Tensor Recorder::import(const Tensor& tensor) {
  return tensor.is_distributed() ? placed_constant(tensor) : placeholder(value_of(tensor));
}

Tensor Recorder::made(const Dims& shape, DType dtype, Device device) {
  const Tensor outline = Tensor::view(nullptr, shape, dtype, {}, slots_, device);
  return Indirect::at(add_buffer({Buffer::Kind::Made, device, shape, dtype}, outline), outline);
}

Tensor Recorder::received(const Tensor& outline, const Tensor& source) {
  const int viewed = value_of(source).buffer;
  return placeholder(program::value_of(outline, [&](const Tensor& leaf) {
    return add_buffer({.kind = Buffer::Kind::Received, .may_view = viewed}, leaf);
  }));
}

uint64_t Recorder::writes_to(const Tensor& piece) {
  uint64_t writes = 0;
  const Value value = value_of(piece);
  program::for_each_view(value, [&](const Value& view) {
    const int root = program::root_of(program_.buffers, view.buffer);
    writes += writes_[program_.buffers[root].kind == Buffer::Kind::Given ? kNone : root];
  });
  return writes;
}

void Recorder::note_write(const Tensor& out, std::string_view name) {
  const int root = program::root_of(program_.buffers, value_of(out).buffer);
  const bool is_given = program_.buffers[root].kind == Buffer::Kind::Given;
  if (is_given) program_.buffers[root].written_as = name;
  ++writes_[is_given ? kNone : root];
}

void Recorder::add_compute(const OpType& op, program::Compute work,
                           std::span<const Tensor> tensors) {
  const bool is_staged = !work.exchange && std::ranges::all_of(tensors, is_on_cpu);
  program::Node node{.name = op.name,
                     .work = std::move(work),
                     .inputs = values_of(tensors.first(op.inputs.size())),
                     .outputs = values_of(tensors.subspan(op.inputs.size())),
                     .is_staged = is_staged,
                     .skips_outputs = op.is_backward};
  require_apart(op, program::Sharing(program_.buffers), node.outputs);
  // A gradient multiplies by any of its inputs as by a weight.
  for (size_t input = 0; input < op.inputs.size(); ++input) {
    if (op.is_backward || op.inputs[input].is_weight) node.stride_bound_inputs |= 1U << input;
  }
  program_.nodes.push_back(std::move(node));
}

Outputs Recorder::call(const OpType& op, Arguments arguments) {
  const auto outs = arguments.tensors.subspan(op.inputs.size());
  std::vector<Tensor> tensors;
  for (const Tensor* input : arguments.tensors.first(op.inputs.size())) {
    tensors.push_back(import(*input));
  }
  if (std::ranges::any_of(tensors, &Tensor::is_distributed)) {
    return call_on_mesh(op, std::move(tensors), arguments);
  }
  const meta::Specs specs = op.infer(arguments);
  const Device device = tensors[0].device();
  Outputs outputs;
  for (size_t index = 0; index < specs.size(); ++index) {
    const auto& [shape, dtype, present] = specs[index];
    if (outs[index]->defined())
      check_out(op.outputs[index].as_out, *outs[index], specs[index], device);
    outputs.push_back(outs[index]->defined() ? import(*outs[index])
                      : present              ? made(shape, dtype, device)
                                             : Tensor());
    tensors.push_back(outputs.back());
  }
  const Settings settings = current_settings();
  add_compute(
      op,
      {op.number, {arguments.attributes.begin(), arguments.attributes.end()}, settings.arithmetic},
      tensors);
  for (size_t index = 0; index < specs.size(); ++index) {
    if (outs[index]->defined()) note_write(outputs[index], op.outputs[index].as_out);
  }
  if (op.view != nullptr && !outs[0]->defined() && !tensors[0].is_list()) {
    program_.nodes.back().same_as = value_of(op.view(ArgumentList(tensors, arguments.attributes)));
  }
  return outputs;
}

void Recorder::call_kernel(const OpType& op, Arguments arguments, Arithmetic arithmetic) {
  std::vector<Tensor> tensors;
  for (const Tensor* tensor : arguments.tensors) tensors.push_back(*tensor);
  add_compute(op,
              {op.number, {arguments.attributes.begin(), arguments.attributes.end()}, arithmetic},
              tensors);
}

Tensor Recorder::copy(const Tensor& source, DType dtype, Device device) {
  if (!source.storage().is_plain()) {
    fail("a recorded program cannot copy {}; do that before", describe(source));
  }
  static_cast<void>(row_copier(dtype, source.dtype()));
  Tensor target = made(source.shape(), dtype, device);
  program_.nodes.push_back({.name = "copy",
                            .work = program::Copy{},
                            .inputs = {value_of(source)},
                            .outputs = {value_of(target)},
                            .is_staged = is_on_cpu(source) && is_on_cpu(target)});
  return target;
}

Recorded Recorder::finish(std::span<const Tensor> results) {
  for (const Tensor& given : results) {
    const Tensor result = import(given);
    if (result.is_distributed()) {
      program_.results.push_back({value_of(dist::state_of(result).local), placed_of(result)});
    } else {
      program_.results.push_back({value_of(result)});
    }
  }
  return_kept_sums();
  program_.given.insert(program_.given.end(), constant_buffers_.begin(), constant_buffers_.end());
  program::simplify(program_);
  recorded_.program = std::make_shared<const program::Program>(std::move(program_));
  return std::move(recorded_);
}

}  // namespace moemesh::api
