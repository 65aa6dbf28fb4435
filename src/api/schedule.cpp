#include "api/schedule.h"

#include <algorithm>
#include <optional>

#include "api/joint_products.h"
#include "api/recorder.h"
#include "api/session.h"
#include "api/slice_nodes.h"
#include "api/whole_nodes.h"
#include "core/check.h"
#include "core/products_kernel.h"
#include "workers/plan.h"
#include "workers/profile.h"
#include "workers/seats.h"

namespace moemesh::api {
namespace {

using program::kNone;
using program::Node;
using program::Value;

/// A kernel reads a list in place only as a stack of weight matrices.
bool must_be_joined(const OpType::Input& input, const Tensor& tensor) {
  return tensor.is_list() && !(input.is_weight && tensor.ndim() > 2);
}

/// Whether a kernel that wrote straight into this output could spoil an input that it still reads.
bool must_be_staged(const OpType::Output& output, const Value& out, const Node& node,
                    const program::Sharing& sharing) {
  for (int input = 0; input < std::ssize(node.inputs); ++input) {
    if (!sharing.may_overlap(out, node.inputs[input])) continue;
    if (std::ranges::count(output.inplace, input) == 0) return true;
    if (!sharing.are_same(out, node.inputs[input])) return true;
  }
  return false;
}

void plan_compute(workers::Plan& plan, const Node& node, std::vector<Tensor> tensors,
                  const program::Sharing& sharing) {
  const auto& work = std::get<program::Compute>(node.work);
  const OpType& op = op_types()[work.op];
  const size_t inputs = op.inputs.size();
  const std::vector<Tensor> targets(tensors.begin() + std::ssize(op.inputs), tensors.end());
  for (size_t input = 0; input < inputs; ++input) {
    if (must_be_joined(op.inputs[input], tensors[input]))
      tensors[input] = plan.clone(tensors[input]);
  }
  std::vector<size_t> staged;
  for (size_t output = 0; output < targets.size(); ++output) {
    if (!must_be_staged(op.outputs[output], node.outputs[output], node, sharing)) continue;
    tensors[inputs + output] = plan.tensor(targets[output].shape(), targets[output].dtype());
    staged.push_back(output);
  }
  op.plan(kernel_key(Backend::Cpu, std::span(tensors).first(inputs)), plan,
          ArgumentList(tensors, work.attributes));
  for (const size_t output : staged) plan.copy(targets[output], tensors[inputs + output]);
}

void plan_products(workers::Plan& plan, const Node& node, std::span<const Tensor> tensors) {
  const auto inputs = tensors.first(node.inputs.size());
  find_kernel<kernel::Products>(kernel_key(Backend::Cpu, inputs))
      ->plan(plan, inputs[0], inputs.subspan(1), tensors.subspan(inputs.size()));
}

std::vector<program::Alias> by_buffer(const program::Program& program,
                                      std::span<const program::Alias> by_place) {
  std::vector<program::Alias> aliases;
  for (const auto& [place, first, offset] : by_place) {
    aliases.push_back({program.given[place], program.given[first], offset});
  }
  return aliases;
}

}  // namespace

Schedule::Schedule(const std::shared_ptr<const program::Program>& program,
                   std::span<const program::Alias> aliases, int threads, dist::Link* link)
    : program_(with_joint_products(
          program, program::Sharing(program->buffers, by_buffer(*program, aliases)))),
      link_(link),
      memory_(*program_) {
  const std::vector<program::Alias> of_buffers = by_buffer(*program_, aliases);
  const program::Sharing sharing(program_->buffers, of_buffers);
  const std::vector<Node>& nodes = program_->nodes;
  std::vector<std::vector<workers::Stage>> stages;
  std::vector<int64_t> bytes(nodes.size());
  for (int number = 0; number < std::ssize(nodes); ++number) {
    stages.push_back(
        plan_node(number, sharing, workers::Profile::threads_to_plan_for(threads), bytes[number]));
    weight_ += 1 + std::ssize(stages.back());
  }
  weight_ += std::ssize(program_->buffers);
  memory_.use_arena(program::Arena(*program_, std::move(bytes)));

  std::optional<program::Order> order;
  std::vector<int> last_stage(nodes.size());
  std::vector<int> step_of_node;
  for (int number = 0; number < std::ssize(nodes); ++number) {
    if (!order) {
      order.emplace(*program_, sharing, memory_.arena());
      steps_.emplace_back();
    }
    step_of_node.push_back(static_cast<int>(steps_.size()) - 1);
    if (!nodes[number].is_staged) {
      steps_.back().whole_nodes.push_back(number);
      if (!nodes[number].outputs.empty()) order.reset();
      continue;
    }
    std::vector<int> needs = order->needs_of(number);
    for (int& need : needs) need = last_stage[need];
    for (workers::Stage& stage : stages[number]) {
      stage.op = nodes[number].name;
      stage.slice = nodes[number].slice;
      needs = {last_stage[number] = steps_.back().region.add(std::move(stage), needs)};
    }
  }
  plan_lifetimes(step_of_node);
}

std::vector<workers::Stage> Schedule::plan_node(int number, const program::Sharing& sharing,
                                                int threads, int64_t& bytes) try {
  const Node& node = program_->nodes[number];
  const auto* compute = std::get_if<program::Compute>(&node.work);
  if (compute != nullptr) require_apart(op_types()[compute->op], sharing, node.outputs);
  if (!node.is_staged) return {};
  const auto* products = std::get_if<program::Products>(&node.work);
  const Arithmetic arithmetic = compute != nullptr    ? compute->arithmetic
                                : products != nullptr ? products->arithmetic
                                                      : Arithmetic{};
  workers::Plan plan(arithmetic,
                     node.slice == kNone ? threads : workers::seats_of_slice(node.slice, threads),
                     memory_.workspace(number));
  std::vector<Tensor> tensors;
  for (const Value& value : node.inputs) tensors.push_back(memory_.indirect(value));
  for (const Value& value : node.outputs) tensors.push_back(memory_.indirect(value));
  if (compute != nullptr) {
    plan_compute(plan, node, std::move(tensors), sharing);
  } else if (products != nullptr) {
    plan_products(plan, node, tensors);
  } else if (!plan_slice_node(plan, node, tensors, link_)) {
    plan.copy(tensors[1], tensors[0]);
  }
  // Later nodes may wait for earlier ones only through this one.
  if (plan.stages().empty()) plan.step([] {});
  bytes = plan.bytes();
  kept_.insert(kept_.end(), plan.kept().begin(), plan.kept().end());
  return std::move(plan.stages());
} catch (const std::exception&) {
  rethrow_naming(program_->nodes[number].name);
}

void Schedule::plan_lifetimes(const std::vector<int>& step_of_node) {
  std::vector<int> last_step(program_->buffers.size(), kNone);
  for (size_t number = 0; number < program_->nodes.size(); ++number) {
    const auto use = [&, step = step_of_node[number]](const Value& view) {
      const program::Buffer::Kind kind = program_->buffers[view.buffer].kind;
      if (kind == program::Buffer::Kind::Given) return;
      if (memory_.arena().buffer_offsets[view.buffer] != program::Arena::kOutside) return;
      if (std::exchange(last_step[view.buffer], step) == kNone &&
          kind == program::Buffer::Kind::Made) {
        steps_[step].allocated.push_back(view.buffer);
      }
    };
    program::for_each_view_of(program_->nodes[number].inputs, use);
    program::for_each_view_of(program_->nodes[number].outputs, use);
  }
  program::for_each_result(*program_, [&](const Value& view) { last_step[view.buffer] = kNone; });
  for (int buffer = 0; buffer < std::ssize(last_step); ++buffer) {
    if (last_step[buffer] != kNone) steps_[last_step[buffer]].released.push_back(buffer);
  }
}

void Schedule::run(Session& session, workers::Crew& crew, std::span<const Tensor* const> leaves,
                   std::span<const Tensor* const> placed, std::span<Tensor> results) {
  const auto end_run = [](RunMemory* memory) { memory->release_all(); };
  const std::unique_ptr<RunMemory, decltype(end_run)> even_on_error(&memory_);
  memory_.bind(leaves, crew.arenas(memory_.arena().bytes));
  WholeNodes whole(session, *program_, memory_, placed);
  for (Step& step : steps_) {
    for (const int buffer : step.allocated) memory_.allocate(buffer);
    step.region.run(crew, session.settings());
    for (const int node : step.whole_nodes) whole.run(program_->nodes[node]);
    for (const int buffer : step.released) memory_.release(buffer);
  }
  memory_.require_unchanged();
  whole.finish(results);
}

}  // namespace moemesh::api
