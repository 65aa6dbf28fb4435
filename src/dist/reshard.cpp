#include "dist/reshard.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/tracing.h"
#include "core/views.h"
#include "dist/pieces.h"
#include "dist/recorder.h"

namespace moemesh::dist {
namespace {

using spmd::Box;

/// A box of the whole tensor that goes to, or comes from, a rank.
struct Share {
  int peer;
  Box box;
};

/// Who gives and gets what in one exchange. Sources with equal boxes are terms of one sum.
struct Routes {
  std::vector<int> group;
  Box held;
  Box wanted;
  std::vector<Share> sources;
  std::vector<Share> destinations;
  bool adds_terms = false;
};

void add_overlap(std::vector<Share>& shares, int peer, const Box& first, const Box& second) {
  Box common = spmd::intersect(first, second);
  if (spmd::box_numel(common) > 0) shares.push_back({peer, std::move(common)});
}

bool is_inside(const Box& held, const Box& wanted) {
  return spmd::box_shape(spmd::intersect(held, wanted)) == spmd::box_shape(wanted);
}

int rank_at(const ProcessMesh& mesh, const Shape& coordinate) {
  return mesh.ranks()[spmd::position_of(mesh.shape(), coordinate)];
}

/// Adds in the order of the ranks, so that a value's bits do not depend on where it lies.
Tensor sum_of(const std::vector<Tensor>& terms, const Tensor& borrowed) {
  const bool may_overwrite = !borrowed.defined() || terms.front().bytes() != borrowed.bytes();
  // a + b equals b + a, so where the first term is the caller's, the second can take the sum.
  if (!may_overwrite && terms.size() == 1) return terms.front();
  const size_t target = may_overwrite ? 0 : 1;
  for (size_t term = 0; term < terms.size(); ++term) {
    if (term != target) add_into(terms[target], terms[term]);
  }
  return terms[target];
}

/// One reshard of one tensor, as one rank sees it.
class Resharder {
 public:
  Resharder(std::string_view op, const Tensor& tensor, Tensor local, Placements placements,
            const Lineage& lineage)
      : op_(op),
        tensor_(tensor),
        local_(std::move(local)),
        now_(std::move(placements)),
        lineage_(lineage.fingerprint) {}

  [[nodiscard]] const Tensor& local() const { return local_; }
  [[nodiscard]] uint64_t lineage() const { return lineage_; }

  void run(const spmd::ReshardStep& step, const ProcessMesh& mesh, const Shape& coordinate) {
    const Device device = local_.device();
    const DType dtype = spmd::local_dtype(tensor_.dtype(), step.to);
    const Box held = spmd::box_at(tensor_.shape(), mesh.shape(), now_, coordinate);
    const Box wanted = spmd::box_at(tensor_.shape(), mesh.shape(), step.to, coordinate);
    if (step.move == spmd::Move::Slice) {
      keep_part(held, wanted);
    } else if (step.move == spmd::Move::ZeroFill) {
      zero_fill(step.to, coordinate, held, wanted);
    } else if (step.move == spmd::Move::AllReduce) {
      all_reduce(purpose(step.to, mesh), ranks_along(mesh, coordinate, step.mesh_dims), dtype);
    } else {
      Routes routes{{}, held, wanted, {}, {}, step.move == spmd::Move::ReduceScatter};
      for (const Shape& at : spmd::coordinates_along(mesh.shape(), coordinate, step.mesh_dims)) {
        const int peer = routes.group.emplace_back(rank_at(mesh, at));
        add_overlap(routes.sources, peer, wanted,
                    spmd::box_at(tensor_.shape(), mesh.shape(), now_, at));
        add_overlap(routes.destinations, peer, held,
                    spmd::box_at(tensor_.shape(), mesh.shape(), step.to, at));
      }
      exchange(purpose(step.to, mesh), spmd::move_name(step.move), routes);
    }
    local_ = local_.to(dtype).to(device);
    now_ = step.to;
  }

  /// From `source`, where there are no terms, to `to` on `target`, where there are none either.
  void cross(const ProcessMesh& source, const ProcessMesh& target, const Placements& to) {
    const Dims& shape = tensor_.shape();
    const int self = rank();
    Routes routes{ranks_of_both(source, target), Box(shape.size()), Box(shape.size()), {}, {}};
    std::vector<int> split_dims;
    for (int mesh_dim = 0; mesh_dim < source.ndim(); ++mesh_dim) {
      if (now_[mesh_dim].is_shard()) split_dims.push_back(mesh_dim);
    }
    const std::optional<Shape> own = source.coordinate(self);
    if (own) routes.held = spmd::box_at(shape, source.shape(), now_, *own);
    bool all_stay = source.size() == target.size() && tensor_.numel() > 0;
    for (int position = 0; position < target.size(); ++position) {
      const int receiver = target.ranks()[position];
      const std::optional<Shape> inside = source.coordinate(receiver);
      // A rank reads from the copy that it is part of; the others spread over the copies.
      const Shape copy =
          inside.value_or(spmd::coordinate_at(source.shape(), position % source.size()));
      const Box wanted =
          spmd::box_at(shape, target.shape(), to, spmd::coordinate_at(target.shape(), position));
      if (receiver == self) routes.wanted = wanted;
      all_stay = all_stay && inside &&
                 spmd::covers(spmd::box_at(shape, source.shape(), now_, *inside), wanted);
      for (const Shape& at : spmd::coordinates_along(source.shape(), copy, split_dims)) {
        if (at == own) add_overlap(routes.destinations, receiver, routes.held, wanted);
        if (receiver != self) continue;
        add_overlap(routes.sources, rank_at(source, at), wanted,
                    spmd::box_at(shape, source.shape(), now_, at));
      }
    }
    const Device device = local_.device();
    if (all_stay) {
      keep_part(routes.held, routes.wanted);
    } else {
      send_across(source, target, to, routes);
    }
    local_ = local_.to(device);
    now_ = to;
  }

  void record(std::string_view argument, const Placements& from) const {
    trace_reshard(argument, from, now_, bytes_sent_);
  }

 private:
  [[nodiscard]] Key format_key() const {
    Key key;
    key << op_ << tensor_;
    return key;
  }

  [[nodiscard]] std::string detail(const Placements& to) const {
    return fmt::format("{}, to {}", describe_placed(tensor_), placements_text(to));
  }

  [[nodiscard]] Purpose purpose(const Placements& to, const ProcessMesh& mesh) const {
    Key key = format_key();
    key << now_ << to << mesh.shape() << mesh.ranks() << lineage_;
    return {op_, detail(to), key.fingerprint()};
  }

  void send_across(const ProcessMesh& source, const ProcessMesh& target, const Placements& to,
                   const Routes& routes) {
    // Ranks outside the source may hold any stand-in, so they learn the lineage instead.
    Key key = format_key();
    key << now_ << source.shape() << source.ranks() << to << target.shape() << target.ranks();
    const Shape lineages = exchange({op_, detail(to), key.fingerprint()}, "send_receive", routes);
    for (int position = 1; position < source.size(); ++position) {
      if (lineages[position] == lineages.front()) continue;
      fail<CommunicationError>("{}: ranks {} and {} disagree on the values of {}", op_,
                               source.ranks().front(), source.ranks()[position],
                               describe_placed(tensor_));
    }
    lineage_ = lineages.front();
  }

  /// `wanted` lies inside `held`, or is empty.
  void keep_part(const Box& held, const Box& wanted) {
    local_ = is_inside(held, wanted) ? view_box(local_, held, wanted)
                                     : Tensor::empty(spmd::box_shape(wanted), local_.storage());
  }

  void zero_fill(const Placements& to, const Shape& coordinate, const Box& held,
                 const Box& wanted) {
    bool keeps_value = true;
    for (size_t mesh_dim = 0; mesh_dim < to.size(); ++mesh_dim) {
      const bool was_copy = to[mesh_dim].is_partial() && now_[mesh_dim].is_replicate();
      keeps_value = keeps_value && !(was_copy && coordinate[mesh_dim] != 0);
    }
    if (keeps_value && held == wanted) return;
    const Tensor term =
        Tensor::zeros(spmd::box_shape(wanted), spmd::local_dtype(tensor_.dtype(), to));
    if (keeps_value) view_box(term, wanted, held).copy_from(local_.to(Device{}));
    local_ = term;
  }

  /// Returns the lineage that each member of the group has.
  Shape exchange(const Purpose& purpose, std::string_view name, const Routes& routes) {
    const int self = rank();
    const Tensor held = local_.to(Device{});
    const Tensor result = Tensor::empty(spmd::box_shape(routes.wanted), held.storage());
    std::vector<Parcel> sends;
    const Box* last_box = nullptr;
    for (const auto& [peer, box] : routes.destinations) {
      if (peer == self) continue;
      const bool same_again = last_box != nullptr && *last_box == box;
      Tensor data =
          same_again ? sends.back().data : contiguous_on_host(view_box(held, routes.held, box));
      sends.push_back({peer, std::move(data)});
      last_box = &box;
    }
    std::vector<Parcel> receives;
    std::vector<Tensor> parts;
    Tensor own_part;
    for (const auto& [peer, box] : routes.sources) {
      if (peer == self) {
        own_part = view_box(held, routes.held, box);
        if (routes.adds_terms) own_part = own_part.contiguous();
        parts.push_back(own_part);
        continue;
      }
      const Tensor place = view_box(result, routes.wanted, box);
      const bool direct = !routes.adds_terms && place.is_contiguous() && !place.scales().defined();
      parts.push_back(direct ? place : Tensor::empty(place.shape(), held.storage()));
      receives.push_back({peer, parts.back()});
    }
    Shape lineages(routes.group.size(), static_cast<int64_t>(lineage_));
    {
      Collective collective(purpose, routes.group, lineages);
      bytes_sent_ += collective.transfer(name, sends, receives);
      lineages = collective.counts();
    }
    assemble(routes, std::move(parts), own_part, result);
    local_ = result;
    return lineages;
  }

  static void assemble(const Routes& routes, std::vector<Tensor> parts, const Tensor& own_part,
                       const Tensor& result) {
    for (size_t first = 0; first < parts.size(); ++first) {
      if (!parts[first].defined()) continue;
      const Box& box = routes.sources[first].box;
      Tensor value = parts[first];
      if (routes.adds_terms) {
        std::vector<Tensor> terms;
        for (size_t other = first; other < parts.size(); ++other) {
          if (routes.sources[other].box == box) terms.push_back(std::exchange(parts[other], {}));
        }
        value = sum_of(terms, own_part);
      }
      const Tensor place = view_box(result, routes.wanted, box);
      if (value.is_list() || value.bytes() != place.bytes()) place.copy_from(value);
    }
  }

  /// Each rank sums one slice of the flattened piece and hands it round in the final dtype, so all
  /// get the same bits.
  void all_reduce(const Purpose& purpose, const std::vector<int>& group, DType dtype) {
    const int self = rank();
    const int64_t count = local_.numel();
    const Tensor terms = contiguous_on_host(local_).reshaped({count});
    const Tensor result = Tensor::empty({count}, dtype);
    const auto slice_of = [&](const Tensor& flat, size_t member) {
      const spmd::Range range =
          spmd::split({0, count}, std::ssize(group), static_cast<int64_t>(member));
      return flat.slice(0, range.begin, range.end);
    };
    const auto own =
        static_cast<size_t>(std::find(group.begin(), group.end(), self) - group.begin());
    const Tensor own_term = slice_of(terms, own);
    const Tensor own_sum = slice_of(result, own);
    std::vector<Tensor> own_terms;
    std::vector<Parcel> terms_out;
    std::vector<Parcel> terms_in;
    std::vector<Parcel> sums_out;
    std::vector<Parcel> sums_in;
    for (size_t member = 0; member < group.size(); ++member) {
      own_terms.push_back(member == own ? own_term
                                        : Tensor::empty(own_term.shape(), terms.storage()));
      if (member == own) continue;
      terms_out.push_back({group[member], slice_of(terms, member)});
      terms_in.push_back({group[member], own_terms.back()});
      sums_out.push_back({group[member], own_sum});
      sums_in.push_back({group[member], slice_of(result, member)});
    }
    Collective collective(purpose, group);
    bytes_sent_ += collective.transfer("all_reduce", terms_out, terms_in);
    own_sum.copy_from(sum_of(own_terms, own_term));
    bytes_sent_ += collective.transfer("all_reduce", sums_out, sums_in);
    local_ = result.reshaped(local_.shape());
  }

  std::string_view op_;
  const Tensor& tensor_;
  Tensor local_;
  Placements now_;
  uint64_t lineage_;
  int64_t bytes_sent_ = 0;
};

}  // namespace

std::vector<int> ranks_along(const ProcessMesh& mesh, const Shape& coordinate,
                             const std::vector<int>& mesh_dims) {
  std::vector<int> ranks;
  for (const Shape& at : spmd::coordinates_along(mesh.shape(), coordinate, mesh_dims)) {
    ranks.push_back(rank_at(mesh, at));
  }
  return ranks;
}

std::vector<int> ranks_of_both(const ProcessMesh& first, const ProcessMesh& second) {
  std::vector<int> ranks = first.ranks();
  if (first == second) return ranks;
  for (const int member : second.ranks()) {
    if (!first.coordinate(member)) ranks.push_back(member);
  }
  return ranks;
}

void trace_reshard(std::string_view argument, const Placements& from, const Placements& to,
                   int64_t bytes_sent) {
  if (TraceEvent* event = tracing::current_event()) {
    event->reshards.push_back(
        {std::string(argument), placements_text(from), placements_text(to), bytes_sent});
  }
}

Tensor run_reshard(std::string_view op, std::string_view argument, const Tensor& tensor,
                   const std::vector<spmd::ReshardStep>& steps) {
  const State& state = state_of(tensor);
  if (steps.empty()) return state.local;
  if (recorder() != nullptr) return recorder()->reshard(op, argument, tensor, steps);
  Resharder resharder(op, tensor, state.local, state.placements, state.lineage);
  for (const spmd::ReshardStep& step : steps)
    resharder.run(step, state.mesh, state.coordinate.value());
  resharder.record(argument, state.placements);
  return resharder.local();
}

PieceOutline outline_after(const Tensor& tensor, const Tensor& piece,
                           const std::vector<spmd::ReshardStep>& steps, bool dequantizes) {
  const State& state = state_of(tensor);
  const auto box_of = [&](const Placements& placements) {
    return spmd::box_at(tensor.shape(), state.mesh.shape(), placements, state.coordinate.value());
  };
  PieceOutline result{dequantizes ? outline_of(piece.shape(), {}, piece.device()) : piece,
                      !dequantizes};
  Box held = box_of(state.placements);
  for (const spmd::ReshardStep& step : steps) {
    const Box wanted = box_of(step.to);
    Storage storage = result.piece.storage();
    storage.dtype = spmd::local_dtype(dequantizes ? DType::Float32 : tensor.dtype(), step.to);
    if (step.move == spmd::Move::Slice && is_inside(held, wanted) &&
        storage == result.piece.storage()) {
      result.piece = view_box(result.piece, held, wanted);
    } else {
      result = {outline_of(spmd::box_shape(wanted), storage, piece.device()), false};
    }
    held = wanted;
  }
  return result;
}

DistTensor reshard_within(std::string_view op, std::string_view argument, const DistTensor& tensor,
                          const Placements& to) {
  if (to == tensor.placements()) return tensor;
  State state = tensor.state();
  const auto steps =
      spmd::plan_reshard(spmd::spec_of(tensor, state.placements), state.mesh.shape(), to);
  state.local = state.coordinate ? run_reshard(op, argument, tensor, steps)
                                 : stand_in(state.local, spmd::local_dtype(tensor.dtype(), to));
  state.placements = to;
  state.own_scales = false;
  return make_tensor(tensor.shape(), tensor.dtype(), std::move(state));
}

DistTensor reshard_across(std::string_view op, const DistTensor& tensor, const Placements& to,
                          const ProcessMesh& mesh) {
  if (recorder() != nullptr) fail("{}: a move to another mesh cannot be recorded", op);
  const DistTensor source =
      reshard_within(op, "tensor", tensor, spmd::without_terms(tensor.placements()));
  State state{mesh, spmd::without_terms(to), mesh.coordinate(rank()), source.state().local, {op}};
  if (state.coordinate || source.state().coordinate) {
    Resharder resharder(op, source, state.local, source.placements(), source.state().lineage);
    resharder.cross(source.mesh(), mesh, state.placements);
    resharder.record("tensor", source.placements());
    state.local = resharder.local();
    state.lineage.fingerprint = resharder.lineage();
  }
  if (!state.coordinate) state.local = stand_in(state.local, tensor.dtype());
  const DistTensor moved = make_tensor(tensor.shape(), tensor.dtype(), std::move(state));
  return reshard_within(op, "tensor", moved, to);
}

}  // namespace moemesh::dist
