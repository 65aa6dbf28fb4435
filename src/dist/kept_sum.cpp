#include "dist/kept_sum.h"

#include <algorithm>

#include "dist/recorder.h"
#include "dist/reshard.h"
#include "dist/values.h"

namespace moemesh::dist {
namespace {

/// How far an all-reduce has come, as a reduce-scatter and then an all-gather.
int reduction_steps(const Placement& placement) {
  return placement.is_partial() ? 0 : placement.is_shard() ? 1 : 2;
}

/// Changes when a term is written to.
uint64_t mark_of(const Tensor& term) {
  return recorder() != nullptr ? recorder()->writes_to(term) : fingerprint_values(term);
}

/// On any rank. Ranks that record the same block know the same.
bool has_changed(std::string_view op, const Tensor& tensor, bool has_changed_here) {
  if (recorder() != nullptr) return has_changed_here;
  const State& state = state_of(tensor);
  Key key;
  key << op << tensor << state.placements << placements_in_use(tensor) << state.lineage.fingerprint;
  const Purpose purpose{op, describe_placed(tensor) + ", already reduced", key.fingerprint()};
  const Shape own(state.mesh.size(), has_changed_here ? 1 : 0);
  const Shape changed = Collective(purpose, state.mesh.ranks(), own).counts();
  return std::ranges::count(changed, 1) > 0;
}

}  // namespace

const Placements& placements_in_use(const Tensor& tensor) {
  const State& state = state_of(tensor);
  return (state.kept_sum ? state_of(state.kept_sum->value) : state).placements;
}

Tensor in_use(std::string_view op, std::string_view argument, const Tensor& tensor) {
  const State& state = state_of(tensor);
  if (!state.kept_sum) return tensor;
  if (!state.coordinate) return state.kept_sum->value;
  const uint64_t terms = mark_of(state.local);
  if (has_changed(op, tensor, terms != state.kept_sum->terms)) {
    state.kept_sum = std::make_shared<const KeptSum>(
        KeptSum{reshard_within(op, argument, tensor, placements_in_use(tensor)), terms});
  }
  return state.kept_sum->value;
}

void keep_sum(const Tensor& tensor, const Placements& placements, const Tensor& piece) {
  const State& state = state_of(tensor);
  const Placements& before = placements_in_use(tensor);
  int progress = 0;
  for (size_t mesh_dim = 0; mesh_dim < placements.size(); ++mesh_dim) {
    if (placements[mesh_dim].is_partial() && !before[mesh_dim].is_partial()) return;
    if (!state.placements[mesh_dim].is_partial()) continue;
    progress += reduction_steps(placements[mesh_dim]) - reduction_steps(before[mesh_dim]);
  }
  if (progress <= 0) return;
  State sum = state;
  sum.placements = placements;
  sum.local = piece;
  const uint64_t terms = state.kept_sum ? state.kept_sum->terms : mark_of(state.local);
  state.kept_sum = std::make_shared<const KeptSum>(
      KeptSum{make_tensor(tensor.shape(), tensor.dtype(), std::move(sum)), terms});
}

}  // namespace moemesh::dist
