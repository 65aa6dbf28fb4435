// The pass that shards a program. It takes the calls in order, applies each op's rule, and records
// the reshards and this rank's part of the work.
#include <algorithm>

#include "api/recorder.h"
#include "core/check.h"
#include "dist/kept_sum.h"
#include "dist/pieces.h"
#include "dist/reshard.h"
#include "dist/step.h"

namespace moemesh::api {
namespace {

/// The state of the first DistTensor, whose mesh the others must share.
const dist::State& lead_state(const OpType& op, const std::vector<Tensor>& inputs) {
  const size_t first = std::ranges::find_if(inputs, &Tensor::is_distributed) - inputs.begin();
  const dist::State& lead = dist::state_of(inputs[first]);
  for (size_t input = first; input < inputs.size(); ++input) {
    if (inputs[input].is_distributed() && dist::state_of(inputs[input]).mesh != lead.mesh) {
      fail("{} and {} must lie on the same mesh; reshard with a mesh moves one",
           op.inputs[first].name, op.inputs[input].name);
    }
  }
  return lead;
}

void append_placements(std::vector<int64_t>& words, const Placements& placements) {
  for (const Placement& placement : placements) {
    words.insert(words.end(),
                 {static_cast<int64_t>(placement.kind), placement.dim, placement.granule});
  }
}

}  // namespace

/// One call of an op on DistTensors.
class Recorder::ShardedCall {
 public:
  ShardedCall(Recorder& recorder, const OpType& op, std::vector<Tensor> inputs, Arguments arguments)
      : recorder_(recorder),
        op_(op),
        arguments_(arguments),
        specs_(op.infer(arguments)),
        inputs_(std::move(inputs)),
        mesh_(lead_state(op, inputs_).mesh),
        coordinate_(mesh_.coordinate(rank())),
        lineage_{op.name} {}

  Outputs record() {
    infer_layouts();
    if (coordinate_ && mesh_.size() > 1) settle_plain_inputs();
    std::vector<Tensor> pieces;
    for (size_t input = 0; input < inputs_.size(); ++input) pieces.push_back(piece_of(input));
    for (size_t output = 0; output < specs_.size(); ++output) pieces.push_back(room_for(output));
    const std::span<const Tensor> results = std::span(pieces).subspan(inputs_.size());
    if (coordinate_) compute(pieces, results);
    Outputs outputs;
    for (size_t output = 0; output < specs_.size(); ++output) {
      outputs.push_back(specs_[output].present ? whole_of(output, results[output]) : Tensor());
    }
    return outputs;
  }

 private:
  /// As the op sees them, which for a value that has been reduced is not Partial.
  [[nodiscard]] Placements placements_of(const Tensor& input) const {
    return input.is_distributed() ? dist::placements_in_use(input) : Placements(mesh_.ndim());
  }

  void infer_layouts() {
    spmd::Problem problem{op_.name,
                          mesh_.shape(),
                          op_.rule != nullptr ? op_.rule(arguments_) : spmd::Signature{},
                          {},
                          {}};
    dist::Key key;
    key << op_.name << mesh_.shape() << current_settings().arithmetic.batch_invariant;
    for (const int64_t word : arguments_.attributes) key << word;
    for (const Tensor& input : inputs_) {
      problem.inputs.push_back(spmd::spec_of(input, placements_of(input)));
      key << input << input.is_distributed() << placements_of(input);
      if (input.is_distributed()) lineage_.add(dist::state_of(input).lineage.fingerprint);
    }
    for (const meta::Spec& output : specs_) {
      problem.outputs.push_back(spmd::spec_of(output.outline(), {}));
    }
    lineage_.add(key.fingerprint());
    layouts_ = spmd::infer_layouts(problem, spmd::cost_tie_break());
    recorder_.program_.replicates |= op_.rule == nullptr;
  }

  void settle_plain_inputs() {
    std::vector<Tensor> plain;
    const auto is_plain = [](const Tensor& input) {
      return input.defined() && !input.is_distributed();
    };
    std::ranges::copy_if(inputs_, std::back_inserter(plain), is_plain);
    recorder_.settle(op_.name, mesh_, plain);
    auto settled = plain.begin();
    for (Tensor& input : inputs_) {
      if (is_plain(input)) input = *settled++;
    }
  }

  /// This rank's piece of an input, as the kernel needs it.
  Tensor piece_of(size_t input) {
    const Tensor& given = inputs_[input];
    if (!given.defined()) return {};
    const std::string_view name = op_.inputs[input].name;
    const Placements& to = layouts_.inputs[input];
    const Tensor source = given.is_distributed() ? dist::in_use(op_.name, name, given)
                                                 : dist::as_copies(given, mesh_, {op_.name});
    // An earlier argument may be the same value, and have reduced it since the layouts were chosen.
    const bool was_reduced = given.is_distributed() && dist::state_of(given).kept_sum;
    Tensor piece =
        resharded(name, source, to, was_reduced ? steps_to(source, to) : layouts_.reshards[input]);
    if (given.is_distributed()) dist::keep_sum(given, to, piece);
    return piece;
  }

  [[nodiscard]] std::vector<spmd::ReshardStep> steps_to(const Tensor& tensor,
                                                        const Placements& to) const {
    const Placements& from = dist::state_of(tensor).placements;
    if (from == to) return {};
    return spmd::plan_reshard(spmd::spec_of(tensor, from), mesh_.shape(), to);
  }

  Tensor resharded(std::string_view name, const Tensor& tensor, const Placements& to,
                   const std::vector<spmd::ReshardStep>& steps) {
    const Tensor& own = dist::state_of(tensor).local;
    if (steps.empty()) return own;
    if (!coordinate_) return dist::stand_in(own, spmd::local_dtype(tensor.dtype(), to));
    Words identity = recorder_.identity_of(tensor);
    append_placements(identity, to);
    Earlier& earlier = recorder_.earlier_[identity];
    const uint64_t writes = recorder_.writes_to(own);
    if (!earlier.result.defined() || earlier.writes != writes) {
      program::Reshard work{std::string(name), recorder_.placed_of(tensor), steps,
                            dist::has_unaligned_pieces(tensor)};
      // The ranks then compare all that the call depends on.
      work.from.fingerprint = lineage_.fingerprint;
      earlier = {writes, recorder_.add_reshard(op_.name, std::move(work), tensor, false)};
    }
    return earlier.result;
  }

  Tensor room_for(size_t output) {
    const auto& [shape, dtype, present] = specs_[output];
    if (!present) return {};
    const Placements& placements = layouts_.outputs[output];
    const DType local_dtype = spmd::local_dtype(dtype, placements);
    if (!coordinate_) return dist::stand_in(specs_[output].outline(), local_dtype);
    return recorder_.made(
        spmd::box_shape(spmd::box_at(shape, mesh_.shape(), placements, *coordinate_)), local_dtype,
        inputs_[0].device());
  }

  void compute(std::span<const Tensor> pieces, std::span<const Tensor> results) {
    const program::Meeting meeting{recorder_.mesh_number(mesh_),
                                   dist::describe_placed(inputs_[0]) + ", ...",
                                   lineage_.fingerprint};
    program::Compute work{op_.number,
                          {arguments_.attributes.begin(), arguments_.attributes.end()},
                          current_settings().arithmetic};
    if (op_.dist_kernel != nullptr) {
      work.exchange = {meeting, {}, layouts_};
      for (const Tensor& input : inputs_) work.exchange->shapes.push_back(input.shape());
    }
    recorder_.add_compute(op_, std::move(work), pieces);
    if (layouts_.choice_dims.empty()) return;
    recorder_.program_.nodes.push_back({.name = op_.name,
                                        .work = program::Choose{meeting, layouts_.choice_dims},
                                        .inputs = {},
                                        .outputs = recorder_.values_of(results),
                                        .skips_outputs = true});
  }

  Tensor whole_of(size_t output, const Tensor& piece) {
    const auto& [shape, dtype, present] = specs_[output];
    dist::State state{mesh_, layouts_.outputs[output], coordinate_, piece, lineage_};
    const int input = op_.outputs[output].gradient_of;
    if (input >= 0) {
      // A gradient takes its input's placements, and every term of a sum has the sum's gradient.
      const Tensor& of = inputs_[input];
      const Placements to = of.is_distributed() ? spmd::without_terms(dist::state_of(of).placements)
                                                : Placements(mesh_.ndim());
      const Tensor gradient = dist::make_tensor(shape, dtype, state);
      state.local = resharded(op_.outputs[output].name, gradient, to, steps_to(gradient, to));
      state.placements = to;
    }
    state.local = recorder_.import(state.local);
    return dist::make_tensor(shape, dtype, std::move(state));
  }

  Recorder& recorder_;
  const OpType& op_;
  Arguments arguments_;
  meta::Specs specs_;
  std::vector<Tensor> inputs_;
  ProcessMesh mesh_;
  std::optional<Shape> coordinate_;
  dist::Lineage lineage_;
  spmd::Layouts layouts_;
};

Outputs Recorder::call_on_mesh(const OpType& op, std::vector<Tensor> inputs, Arguments arguments) {
  for (size_t output = 0; output < op.outputs.size(); ++output) {
    if (!arguments.tensors[op.inputs.size() + output]->defined()) continue;
    fail("{} cannot be given with a DistTensor input", op.outputs[output].as_out);
  }
  return ShardedCall(*this, op, std::move(inputs), arguments).record();
}

int Recorder::mesh_number(const ProcessMesh& mesh) {
  std::vector<ProcessMesh>& meshes = program_.meshes;
  const auto found = std::ranges::find(meshes, mesh);
  if (found != meshes.end()) return static_cast<int>(found - meshes.begin());
  meshes.push_back(mesh);
  return static_cast<int>(meshes.size()) - 1;
}

program::Placed Recorder::placed_of(const Tensor& tensor) {
  const dist::State& state = dist::state_of(tensor);
  return {mesh_number(state.mesh), state.placements,          tensor.shape(),  tensor.dtype(),
          state.lineage.last_op,   state.lineage.fingerprint, state.own_scales};
}

Tensor Recorder::with_piece(const Tensor& tensor, Tensor piece, dist::Lineage lineage) {
  dist::State state = dist::state_of(tensor);
  mesh_number(state.mesh);
  state.local = std::move(piece);
  state.lineage = lineage;
  return dist::make_tensor(tensor.shape(), tensor.dtype(), std::move(state));
}

Tensor Recorder::placed_argument(const Tensor& example, bool keeps_origin) {
  const dist::State& state = dist::state_of(example);
  for (const PlacedArgument& earlier : placed_arguments_) {
    if (&dist::state_of(earlier.example) == &state) return earlier.placeholder;
  }
  const dist::Lineage lineage{keeps_origin ? state.lineage.last_op : "an argument",
                              placed_arguments_.size()};
  const auto placeholder_of = [&](const Tensor& tensor) {
    return with_piece(tensor, argument(dist::state_of(tensor).local), lineage);
  };
  Tensor result = placeholder_of(example);
  const dist::State& own = dist::state_of(result);
  if (state.kept_sum) {
    own.kept_sum = std::make_shared<const dist::KeptSum>(
        dist::KeptSum{placeholder_of(state.kept_sum->value), writes_to(own.local)});
  }
  placed_arguments_.push_back({example, result, own.kept_sum});
  return result;
}

Tensor Recorder::placed_constant(const Tensor& tensor) {
  const dist::State& state = dist::state_of(tensor);
  if (state.local.is_placeholder()) {
    value_of(state.local);  // Throws for one of another program.
    mesh_number(state.mesh);
    return tensor;
  }
  const auto [known, is_new] = placed_constants_.emplace(&state, Tensor());
  if (is_new) {
    recorded_.placed_constants.push_back(tensor);
    known->second = with_piece(tensor, import(state.local),
                               {state.lineage.last_op, ~uint64_t{placed_constants_.size()}});
  }
  return known->second;
}

void Recorder::return_kept_sums() {
  for (size_t number = 0; number < placed_arguments_.size(); ++number) {
    const dist::State& state = dist::state_of(placed_arguments_[number].placeholder);
    if (state.kept_sum == placed_arguments_[number].kept_sum) continue;
    if (state.kept_sum->terms != writes_to(state.local)) continue;
    const Tensor& sum = state.kept_sum->value;
    program_.kept_sums.push_back({number, {value_of(dist::state_of(sum).local), placed_of(sum)}});
  }
}

Recorder::Words Recorder::identity_of(const Tensor& tensor) {
  const dist::State& state = dist::state_of(tensor);
  // An empty piece may look like any other, so the whole and its lineage count too.
  Words words{mesh_number(state.mesh), static_cast<int64_t>(state.lineage.fingerprint),
              static_cast<int64_t>(tensor.dtype()), tensor.ndim()};
  words.insert(words.end(), tensor.shape().begin(), tensor.shape().end());
  append_placements(words, state.placements);
  const Value piece = value_of(state.local);
  program::for_each_view(piece, [&](const Value& view) {
    words.insert(words.end(),
                 {view.buffer, view.offset, static_cast<int64_t>(view.storage.layout)});
    words.insert(words.end(), view.strides.begin(), view.strides.end());
  });
  return words;
}

Tensor Recorder::add_reshard(std::string_view op, program::Reshard work, const Tensor& tensor,
                             bool is_needed) {
  const Tensor own = import(dist::state_of(tensor).local);
  const auto [piece, is_view] = dist::outline_after(tensor, own, work.steps, work.dequantizes);
  program::Node node{.name = op, .work = std::move(work), .inputs = {}, .outputs = {}};
  node.is_needed = is_needed || is_view;
  Tensor result = is_view ? piece : received(piece, own);
  if (!is_view) {
    node.inputs = {value_of(own)};
    node.outputs = {value_of(result)};
  }
  program_.nodes.push_back(std::move(node));
  return result;
}

// It is kept even if nothing reads it here, since another rank may want its result.
Tensor Recorder::reshard(std::string_view op, std::string_view argument, const Tensor& tensor,
                         const std::vector<spmd::ReshardStep>& steps) {
  return add_reshard(op, {std::string(argument), placed_of(tensor), steps}, tensor, true);
}

void Recorder::settle(std::string_view op, const ProcessMesh& mesh, std::span<Tensor> arrays) {
  program::Node node{
      .name = op, .work = program::Settle{mesh_number(mesh)}, .inputs = {}, .outputs = {}};
  for (Tensor& array : arrays) {
    Earlier& earlier = earlier_[identity_of(dist::as_copies(array, mesh, {}))];
    if (const uint64_t writes = writes_to(array);
        !earlier.result.defined() || earlier.writes != writes) {
      earlier = {writes, received(array, array)};
      node.inputs.push_back(value_of(array));
      node.outputs.push_back(value_of(earlier.result));
    }
    array = earlier.result;
  }
  if (!node.inputs.empty()) program_.nodes.push_back(std::move(node));
}

Tensor Recorder::join(const Tensor& whole) {
  const Tensor& piece = dist::state_of(whole).local;
  Tensor joined = received(piece, piece);
  program_.nodes.push_back({.name = "from_local",
                            .work = program::Join{placed_of(whole)},
                            .inputs = {value_of(piece)},
                            .outputs = {value_of(joined)},
                            .is_needed = true});
  return joined;
}

}  // namespace moemesh::api
