#include "spmd/reshard_plan.h"

#include <array>

#include "core/check.h"

namespace moemesh::spmd {
namespace {

/// Whether `mesh_dim` cuts the same ranges under both, whatever their granules. That depends on the
/// mesh dims before it, whose pieces it cuts.
bool keeps_its_cuts(const Shape& shape, const Shape& mesh, const Placements& from,
                    const Placements& to, size_t mesh_dim) {
  const int dim = from[mesh_dim].dim;
  bool has_other_granules = false;
  for (size_t outer = 0; outer <= mesh_dim; ++outer) {
    if (from[outer].splits(dim) != to[outer].splits(dim) && mesh[outer] > 1) return false;
    has_other_granules =
        has_other_granules || (from[outer].splits(dim) && from[outer] != to[outer]);
  }
  const Shape outer_mesh(mesh.begin(), mesh.begin() + static_cast<int64_t>(mesh_dim) + 1);
  for (int64_t position = 0; has_other_granules && position < mesh_size(outer_mesh); ++position) {
    const Shape at = coordinate_at(outer_mesh, position);
    if (range_at(shape[dim], dim, outer_mesh, from, at) !=
        range_at(shape[dim], dim, outer_mesh, to, at)) {
      return false;
    }
  }
  return true;
}

/// Whether a rank's piece under `from` lies inside its piece once `mesh_dim` stops cutting.
bool is_innermost_cut(const Placements& from, const Placements& to, size_t mesh_dim) {
  for (size_t inner = mesh_dim + 1; inner < to.size(); ++inner) {
    if (to[inner].splits(from[mesh_dim].dim)) return false;
  }
  return true;
}

class ReshardPlanner {
 public:
  ReshardPlanner(const Spec& tensor, const Shape& mesh)
      : tensor_(tensor), mesh_(mesh), now_(tensor.placements) {}

  [[nodiscard]] const Placements& now() const { return now_; }
  std::vector<ReshardStep> finish() { return std::move(steps_); }

  /// Every rank fetches its new piece from those that hold it, once for each term that it adds.
  void exchange(const Placements& to) {
    if (to == now_) return;
    ReshardStep step{Move::Slice, to, {}};
    int64_t terms = 1;
    bool only_gathers = true;
    for (size_t mesh_dim = 0; mesh_dim < mesh_.size(); ++mesh_dim) {
      const bool reduces = now_[mesh_dim].is_partial() && !to[mesh_dim].is_partial();
      const bool recuts =
          now_[mesh_dim].is_shard() && !keeps_its_cuts(tensor_.shape, mesh_, now_, to, mesh_dim);
      if (mesh_[mesh_dim] == 1 || !(reduces || recuts)) continue;
      step.mesh_dims.push_back(static_cast<int>(mesh_dim));
      if (reduces) terms *= mesh_[mesh_dim];
      only_gathers = only_gathers && to[mesh_dim].is_replicate();
    }
    if (!step.mesh_dims.empty()) {
      step.move = only_gathers ? Move::AllGather : Move::AllToAll;
      if (terms > 1) step.move = Move::ReduceScatter;
      int64_t values = 0;
      for (int64_t position = 0; position < mesh_size(mesh_); ++position) {
        const Shape coordinate = coordinate_at(mesh_, position);
        const Box wanted = box_at(tensor_.shape, mesh_, to, coordinate);
        const Box held = box_at(tensor_.shape, mesh_, now_, coordinate);
        values += terms * box_numel(wanted) - box_numel(intersect(wanted, held));
      }
      step.bytes = bytes_of(values, local_dtype(tensor_.dtype, now_));
      if (values == 0 && checked_numel(tensor_.shape) > 0) step = {Move::Slice, to, {}};
    }
    push(std::move(step));
  }

  /// A reduce-scatter of the flattened pieces, then an all-gather of the finished sums.
  void all_reduce(const Placements& to) {
    if (to == now_) return;
    ReshardStep step{Move::AllReduce, to, {}};
    int64_t group = 1;
    int64_t copies = 1;
    for (size_t mesh_dim = 0; mesh_dim < mesh_.size(); ++mesh_dim) {
      if (now_[mesh_dim] != to[mesh_dim]) {
        step.mesh_dims.push_back(static_cast<int>(mesh_dim));
        group *= mesh_[mesh_dim];
      } else if (!to[mesh_dim].is_shard()) {
        copies *= mesh_[mesh_dim];
      }
    }
    if (group == 1) return push({Move::Slice, to, {}});
    const int64_t values = checked_numel(tensor_.shape) * copies * (group - 1);
    step.bytes = bytes_of(values, local_dtype(tensor_.dtype, now_)) +
                 bytes_of(values, local_dtype(tensor_.dtype, to));
    push(std::move(step));
  }

  void zero_fill(const Placements& to) {
    if (to != now_) push({Move::ZeroFill, to, {}});
  }

 private:
  void push(ReshardStep step) {
    now_ = step.to;
    steps_.push_back(std::move(step));
  }

  const Spec& tensor_;
  const Shape& mesh_;
  Placements now_;
  std::vector<ReshardStep> steps_;
};

}  // namespace

std::string_view move_name(Move move) {
  constexpr std::array kNames = {"slice",      "zero_fill",      "all_gather",
                                 "all_to_all", "reduce_scatter", "all_reduce"};
  return kNames.at(static_cast<size_t>(move));
}

std::vector<ReshardStep> plan_reshard(const Spec& tensor, const Shape& mesh, const Placements& to) {
  const Placements& from = tensor.placements;
  ReshardPlanner planner(tensor, mesh);

  // Terms are added while the pieces are smallest: after all slicing and before any gathering.
  Placements scattered = from;
  Placements reduced = from;
  bool reduces = false;
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    const bool loses_terms = from[mesh_dim].is_partial() && !to[mesh_dim].is_partial();
    reduces = reduces || loses_terms;
    if (to[mesh_dim].is_shard()) scattered[mesh_dim] = to[mesh_dim];
    if (to[mesh_dim].is_shard() || loses_terms) reduced[mesh_dim] = to[mesh_dim];
  }
  if (reduces) {
    planner.exchange(scattered);
    planner.all_reduce(reduced);
  }

  Placements filled_from = to;
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    const Placement& now = planner.now()[mesh_dim];
    if (!to[mesh_dim].is_partial()) continue;
    const bool must_gather = now.is_shard() && !is_innermost_cut(planner.now(), to, mesh_dim);
    filled_from[mesh_dim] = must_gather ? Placement(Replicate()) : now;
  }
  planner.exchange(filled_from);
  planner.zero_fill(to);
  return planner.finish();
}

}  // namespace moemesh::spmd
