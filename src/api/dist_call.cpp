#include "api/dist_call.h"

#include <algorithm>
#include <unordered_map>

#include "core/brief_lock.h"
#include "core/check.h"
#include "dist/copies.h"
#include "dist/kept_sum.h"
#include "dist/pieces.h"
#include "dist/reshard.h"
#include "moemesh/runtime.h"

namespace moemesh::api {
namespace {

/// The state of the first DistTensor, whose mesh the others must share.
const dist::State& lead_state(const std::vector<DistCall::Input>& inputs) {
  const auto first = std::find_if(inputs.begin(), inputs.end(),
                                  [](const auto& input) { return input.tensor->is_distributed(); });
  const ProcessMesh& mesh = dist::state_of(*first->tensor).mesh;
  for (const auto& [name, tensor] : inputs) {
    if (tensor->is_distributed() && dist::state_of(*tensor).mesh != mesh) {
      fail("{} and {} must lie on the same mesh; reshard with a mesh moves one", first->name, name);
    }
  }
  return dist::state_of(*first->tensor);
}

template <class Value, class Make>
std::shared_ptr<const Value> cached(const std::string& key, const Make& make) {
  // Every batch size makes an entry, so a long-lived server starts afresh now and then.
  constexpr size_t kMostEntries = 4096;
  using Entries = std::unordered_map<std::string, std::shared_ptr<const Value>>;
  static Entries* entries = nullptr;  // Outlives calls made during exit.
  {
    const auto lock = brief_lock();
    if (entries == nullptr) entries = new Entries();
    if (const auto found = entries->find(key); found != entries->end()) return found->second;
  }
  auto made = std::make_shared<const Value>(make());
  const auto lock = brief_lock();
  if (entries->size() >= kMostEntries) entries->clear();
  return entries->emplace(key, std::move(made)).first->second;
}

}  // namespace

DistCall::DistCall(Call& call, std::initializer_list<Input> inputs, dist::Key attributes)
    : call_(call),
      inputs_(inputs),
      lead_(lead_state(inputs_)),
      mesh_(lead_.mesh),
      coordinate_(lead_.coordinate),
      key_(std::move(attributes)) {
  key_ << call.op() << mesh_.shape() << batch_invariant();
  lineage_.last_op = call.op();
  if (is_on_mesh() && mesh_.size() > 1 && !dist::Unaccompanied::holds()) settle_plain_inputs();
  pieces_.reserve(inputs_.size());
  for (const auto& [name, tensor] : inputs_) {
    key_ << *tensor << tensor->is_distributed();
    pieces_.push_back(tensor);
    if (!tensor->is_distributed()) continue;
    key_ << dist::placements_in_use(*tensor);
    lineage_.add(dist::state_of(*tensor).lineage.fingerprint);
  }
  lineage_.add(key_.fingerprint());
}

void DistCall::settle_plain_inputs() {
  const auto is_plain = [](const Input& input) {
    return input.tensor->defined() && !input.tensor->is_distributed();
  };
  for (const Input& input : inputs_) {
    if (is_plain(input)) plain_inputs_.push_back(*input.tensor);
  }
  if (plain_inputs_.empty()) return;
  lineage_.add(dist::settle_rounding(call_.op(), mesh_, plain_inputs_));
  const Tensor* settled = plain_inputs_.data();
  for (Input& input : inputs_) {
    if (is_plain(input)) input.tensor = settled++;
  }
}

void DistCall::infer_sharding(const meta::Specs& global,
                              const std::function<std::optional<spmd::Signature>()>& rule) {
  plan_ = cached<Plan>(key_.bytes(), [&] {
    const std::optional<spmd::Signature> signature = rule();
    spmd::Problem problem{call_.op(), mesh_.shape(), signature.value_or(spmd::Signature{}), {}, {}};
    for (size_t input = 0; input < inputs_.size(); ++input) {
      problem.inputs.push_back(spmd::spec_of(*inputs_[input].tensor, placements_of(input)));
    }
    for (const meta::Spec& output : global) {
      problem.outputs.push_back(spmd::spec_of(output.outline(), {}));
    }
    return Plan{spmd::infer_layouts(problem, spmd::cost_tie_break()), signature.has_value()};
  });
  if (TraceEvent* event = tracing::current_event()) event->replicated = !plan_->has_rule;
}

void DistCall::create_outputs() {
  for (const Placements& placements : layouts().outputs) {
    outputs_.push_back({mesh_, placements, coordinate_, {}, lineage_});
  }
}

void DistCall::set_global_shapes(const meta::Specs& global) {
  global_ = {global.begin(), global.end()};
  for (size_t output = 0; !is_on_mesh() && output < outputs_.size(); ++output) {
    dist::State& state = outputs_[output];
    const meta::Spec& spec = global[output];
    if (!spec.present) continue;
    state.local = dist::stand_in(spec.outline(), spmd::local_dtype(spec.dtype, state.placements));
  }
}

void DistCall::reshard_inputs() {
  for (size_t input = 0; input < inputs_.size(); ++input) {
    const auto& [name, tensor] = inputs_[input];
    const std::vector<spmd::ReshardStep>& steps = layouts().reshards[input];
    const dist::State* state = tensor->is_distributed() ? &dist::state_of(*tensor) : nullptr;
    if (state != nullptr && state->kept_sum) {
      // Not by the plan's steps: an earlier argument may be the same value, and have reduced it.
      const Tensor sum = dist::in_use(call_.op(), name, *tensor);
      pieces_[input] = &new_pieces_.emplace_front(
          dist::reshard_within(call_.op(), name, sum, layouts().inputs[input]).state().local);
    } else if (steps.empty()) {
      pieces_[input] = state != nullptr ? &state->local : tensor;
      continue;
    } else {
      const Tensor source =
          dist::has_unaligned_pieces(*tensor) ? dequantize(DistTensor(*tensor)) : *tensor;
      pieces_[input] = &new_pieces_.emplace_front(
          dist::run_reshard(call_.op(), name, source, mesh_, coordinate(), steps, lineage_));
    }
    if (state != nullptr) dist::keep_sum(*tensor, layouts().inputs[input], *pieces_[input]);
  }
}

void DistCall::prepare_data() {
  for (const Tensor*& piece : pieces_) piece = &call_.prepare(*piece);
}

void DistCall::allocate_local_outputs() {
  for (size_t output = 0; output < outputs_.size(); ++output) {
    dist::State& state = outputs_[output];
    const auto& [shape, dtype, present] = global_[output];
    if (!present) continue;
    const spmd::Box box = spmd::box_at(shape, mesh_.shape(), state.placements, coordinate());
    state.local =
        Tensor::empty(spmd::box_shape(box), spmd::local_dtype(dtype, state.placements), device());
  }
}

void DistCall::settle_choices() {
  if (layouts().choice_dims.empty()) return;
  std::vector<Tensor> results;
  for (const dist::State& state : outputs_) {
    if (state.local.defined()) results.push_back(state.local);
  }
  dist::settle_choices(purpose(), mesh_, layouts().choice_dims, results);
  auto settled = results.begin();
  for (dist::State& state : outputs_) {
    if (state.local.defined()) state.local = *settled++;
  }
}

void DistCall::reshard_gradient(size_t output, std::string_view name, size_t input) {
  const auto& [shape, dtype, present] = global_[output];
  if (!present) return;
  // Every term of a sum has the sum's gradient.
  const Tensor& of = *inputs_[input].tensor;
  const Placements to = of.is_distributed() ? spmd::without_terms(dist::state_of(of).placements)
                                            : Placements(mesh_.ndim());
  const DistTensor gradient = dist::make_tensor(shape, dtype, outputs_[output]);
  outputs_[output] = dist::state_of(dist::reshard_within(call_.op(), name, gradient, to));
}

Outputs DistCall::finish() {
  // A rank outside the mesh must see later calls' inputs as the others do.
  for (size_t input = 0; !is_on_mesh() && input < inputs_.size(); ++input) {
    const Tensor& tensor = *inputs_[input].tensor;
    if (!tensor.is_distributed() || !spmd::has_partial(dist::state_of(tensor).placements)) continue;
    const Placements& to = layouts().inputs[input];
    const DType dtype = spmd::local_dtype(tensor.dtype(), to);
    dist::keep_sum(tensor, to, dist::stand_in(dist::state_of(tensor).local, dtype));
  }
  Outputs results;
  for (dist::State& state : outputs_) results.push_back(std::move(state.local));
  call_.finish(results);
  for (size_t output = 0; output < outputs_.size(); ++output) {
    if (!global_[output].present) continue;
    outputs_[output].local = std::move(results[output]);
    results[output] = dist::make_tensor(global_[output].shape, global_[output].dtype,
                                        std::move(outputs_[output]));
  }
  return results;
}

const Shape& DistCall::coordinate() const {
  if (!coordinate_) fail<Error>("{}: this rank is not on the mesh", call_.op());
  return *coordinate_;
}

dist::Purpose DistCall::purpose() const {
  return {call_.op(), dist::describe_placed(*inputs_[0].tensor) + ", ...", lineage_.fingerprint};
}

spmd::Range DistCall::range_of(std::string_view name, int dim, const Shape& coordinate) const {
  return spmd::range_at(whole(name).size(dim), dim, mesh_.shape(), layouts().inputs[index_of(name)],
                        coordinate);
}

const Tensor& DistCall::whole(std::string_view name) const {
  return *inputs_.at(index_of(name)).tensor;
}

size_t DistCall::index_of(std::string_view name) const {
  const auto named = [&](const Input& input) { return input.name == name; };
  return std::find_if(inputs_.begin(), inputs_.end(), named) - inputs_.begin();
}

Placements DistCall::placements_of(size_t input) const {
  const Tensor& tensor = *inputs_[input].tensor;
  return tensor.is_distributed() ? dist::placements_in_use(tensor) : Placements(mesh_.ndim());
}

}  // namespace moemesh::api
