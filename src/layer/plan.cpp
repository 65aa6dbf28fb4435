#include "layer/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "core/formats.h"
#include "dist/pieces.h"
#include "layer/cost.h"
#include "layer/place.h"
#include "moemesh/layer_plan.h"
#include "moemesh/runtime.h"
#include "spmd/report.h"

namespace moemesh {
namespace layer {
namespace {

constexpr std::array<std::string_view, 4> kRoleNames = {"ep", "ep-a2a", "tp", "dp"};

std::optional<Role> role_called(std::string_view name) {
  for (size_t role = 0; role < kRoleNames.size(); ++role) {
    if (kRoleNames.at(role) == name) return static_cast<Role>(role);
  }
  return std::nullopt;
}

/// Gate, up and down are cut at the same places, between the blocks of all three formats.
int64_t width_granule(const ExpertWeights& ffn) {
  // Activations are rounded a panel's block at a time, and each rank should see the same blocks.
  const int64_t rounded = is_quantized(ffn.down.dtype()) ? panel_block_values(ffn.down.dtype()) : 1;
  const int64_t granule = std::lcm(std::lcm(ffn.up.granule(1), ffn.down.granule(2)), rounded);
  return ffn.gate.defined() ? std::lcm(granule, ffn.gate.granule(1)) : granule;
}

/// `choices` has a placement for each Role.
Placements by_role(const Roles& roles, const std::array<Placement, 4>& choices) {
  Placements placements;
  for (const Role role : roles) placements.push_back(choices.at(static_cast<size_t>(role)));
  return placements;
}

std::vector<SpmdStep> expected_exchange(const LayerSpec& spec, const Shape& mesh,
                                        const Roles& roles, const LayerPlanOptions& options,
                                        bool returns_slots) {
  const double group = ranks_in(Role::Exchange, roles, mesh);
  if (group == 1) return {};
  const int64_t holders = std::llround(group * ranks_in(Role::Experts, roles, mesh));
  const int64_t experts = spec.num_experts();
  // The chance that a token needs a given rank, averaged over the ranks.
  double chance = 0;
  for (int64_t holder = 0; holder < holders; ++holder) {
    const int64_t others = experts - spmd::split({0, experts}, holders, holder).size();
    double miss = 1;
    for (int64_t slot = 0; slot < std::min(spec.top_k, experts); ++slot) {
      miss *=
          std::max(static_cast<double>(others - slot), 0.0) / static_cast<double>(experts - slot);
    }
    chance += (1 - miss) / static_cast<double>(holders);
  }
  const double pairs =
      static_cast<double>(options.tokens) / ranks_in(Role::Data, roles, mesh) / group * (group - 1);
  const double rows = pairs * chance;
  const double slots = pairs * static_cast<double>(spec.top_k) / static_cast<double>(holders);
  const int64_t hidden = spec.experts.up.size(2);
  const auto bytes = [](double count, int64_t values, DType dtype) {
    return std::llround(count * static_cast<double>(spmd::bytes_of(values, dtype)));
  };
  return {{"dispatch", bytes(rows, hidden, options.x_dtype)},
          {"routes", bytes(rows, 2 * spec.top_k, DType::Float32)},
          {"combine", bytes(returns_slots ? slots : rows, hidden, DType::Float32)}};
}

LayerPlan plan_traffic(const LayerSpec& spec, const Shape& mesh, const Roles& roles,
                       const LayerPlanOptions& options, bool returns_slots) {
  const Tensor rows = Tensor::view(nullptr, {options.tokens, spec.hidden_size()}, options.x_dtype);
  const Placements whole(mesh.size());
  const Placements tokens = by_role(roles, {Replicate(), Shard(0), Replicate(), Shard(0)});
  const Placements terms = by_role(roles, {Partial(), Shard(0), Partial(), Shard(0)});
  return {.roles = {},
          .weights = {},
          .x = spmd::report("x", spmd::spec_of(rows, whole), mesh, tokens),
          .exchange = expected_exchange(spec, mesh, roles, options, returns_slots),
          .y = spmd::report("y", spmd::spec_of(rows, terms), mesh, whole)};
}

Estimate call_cost(const LayerSpec& spec, const Shape& mesh, const Roles& roles,
                   const LayerPlanOptions& call, const LayerPlan& traffic) {
  Estimate time = experts_cost(spec.experts, spec.top_k, call.tokens, mesh, roles, call.machine);
  if (spmd::mesh_size(mesh) == 1) return time;
  // Every step is a header and a payload. The checks of x, the routing and the ids, and the
  // all-reduce's second half, add four.
  const auto hops =
      static_cast<double>(2 * (traffic.exchange.size() + traffic.y.reshard.size()) + 4);
  // Plans differ little in what it costs to start their messages, so that is left out.
  return time +=
         traffic_cost(static_cast<double>(traffic.bytes_sent_per_rank()), 0, hops, call.machine);
}

/// Changes one of the open dims at a time, for as long as that helps. It plans for one fixed batch,
/// since the weights are placed before any batch is seen.
void improve_roles(const LayerSpec& spec, const Shape& mesh, const std::vector<size_t>& open,
                   const Machine& machine, Roles& roles) {
  const LayerPlanOptions batch{.machine = machine};
  const auto seconds_with = [&](const Roles& trial) {
    return call_cost(spec, mesh, trial, batch, plan_traffic(spec, mesh, trial, batch, false))
        .seconds();
  };
  double best = seconds_with(roles);
  for (bool improved = true; improved;) {
    improved = false;
    for (const size_t dim : open) {
      for (const Role role : {Role::Experts, Role::Exchange, Role::Width}) {
        Roles trial = roles;
        trial[dim] = role;
        const double seconds = seconds_with(trial);
        if (seconds >= best) continue;
        best = seconds;
        roles = trial;
        improved = true;
      }
    }
  }
}

}  // namespace

std::vector<std::string> role_names(const Roles& roles) {
  std::vector<std::string> names;
  for (const Role role : roles) names.emplace_back(kRoleNames.at(static_cast<size_t>(role)));
  return names;
}

double ranks_in(Role wanted, const Roles& roles, const Shape& mesh) {
  double ranks = 1;
  for (size_t dim = 0; dim < mesh.size(); ++dim) {
    if (roles[dim] == wanted) ranks *= static_cast<double>(mesh[dim]);
  }
  return ranks;
}

std::pair<Placements, Placements> ffn_placements(const ExpertWeights& experts, const Roles& roles) {
  const auto routed = [&](int dim) {
    const Shard width = experts.down.defined() ? Shard(dim, width_granule(experts)) : Shard(0);
    return by_role(roles, {Shard(0), Shard(0), width, Replicate()});
  };
  return {routed(1), routed(2)};
}

void check_plan(std::string_view plan) {
  if (plan != "auto" && role_called(plan).value_or(Role::Data) == Role::Data) {
    fail("MoeLayer: plan must be 'auto', 'ep', 'ep-a2a' or 'tp'; got '{}'", plan);
  }
}

Roles choose_roles(const LayerSpec& spec, const MeshShape& mesh, std::string_view plan,
                   const Machine& machine) {
  check_plan(plan);
  check_machine("MoeLayer", machine);
  const std::optional<Role> asked = role_called(plan);
  Roles roles;
  std::vector<size_t> open;
  for (size_t dim = 0; dim < mesh.sizes.size(); ++dim) {
    const std::optional<Role> named = role_called(mesh.names.empty() ? "" : mesh.names[dim]);
    if (!named) open.push_back(dim);
    const bool exchanges = named == Role::Experts && asked == Role::Exchange;
    roles.push_back(exchanges ? Role::Exchange : named.value_or(asked.value_or(Role::Experts)));
  }
  if (!asked) {
    improve_roles(spec, mesh.sizes, open, machine, roles);
  } else if (std::count(roles.begin(), roles.end(), *asked) == 0) {
    // A plan that the names leave no dim for overrides them.
    std::replace_if(
        roles.begin(), roles.end(), [](Role role) { return role != Role::Data; }, *asked);
  }
  return roles;
}

std::vector<PlacedWeight> expert_placements(LayerSpec& spec, const Roles& roles) {
  const auto routed = [&](Placement width) {
    return by_role(roles, {Shard(0), Shard(0), width, Replicate()});
  };
  const auto [inner, down] = ffn_placements(spec.experts, roles);
  ExpertOptions& options = spec.expert_options;
  std::vector<PlacedWeight> weights = {{"gate", &spec.experts.gate, inner},
                                       {"up", &spec.experts.up, inner},
                                       {"down", &spec.experts.down, down},
                                       {"gate_bias", &options.gate_bias, inner},
                                       {"up_bias", &options.up_bias, inner},
                                       {"down_bias", &options.down_bias, routed(Partial())},
                                       {"gate_scale", &options.gate_scale, routed(Replicate())},
                                       {"up_scale", &options.up_scale, routed(Replicate())},
                                       {"down_scale", &options.down_scale, routed(Replicate())}};
  if (spec.shared.up.defined()) {
    // Ranks that see the same tokens each take a slice of the shared expert. It then counts once,
    // and joins the all-reduce that they need anyway.
    const auto shared = [&](int dim) {
      const Shard slice(dim, width_granule(spec.shared));
      return by_role(roles, {slice, Replicate(), slice, Replicate()});
    };
    weights.insert(weights.end(), {{"shared_gate", &spec.shared.gate, shared(1)},
                                   {"shared_up", &spec.shared.up, shared(1)},
                                   {"shared_down", &spec.shared.down, shared(2)}});
  }
  std::erase_if(weights, [](const PlacedWeight& weight) { return !weight.tensor->defined(); });
  return weights;
}

}  // namespace layer

int64_t LayerPlan::weight_bytes_per_rank() const {
  int64_t bytes = 0;
  for (const SpmdTensor& weight : weights) bytes += weight.local_bytes;
  return bytes;
}

int64_t LayerPlan::bytes_sent_per_rank() const {
  int64_t bytes = 0;
  for (const std::vector<SpmdStep>* steps : {&x.reshard, &exchange, &y.reshard}) {
    for (const SpmdStep& step : *steps) bytes += step.bytes_sent;
  }
  return bytes;
}

LayerPlan explain_layer(const LayerSpec& spec, const MeshShape& mesh,
                        const LayerPlanOptions& options) {
  spmd::check_mesh(mesh);
  layer::check_layer_spec(spec);
  if (options.tokens < 0 || !is_float(options.x_dtype)) {
    fail("explain_layer: expected 0 or more tokens of a float type; got {} of {}", options.tokens,
         dtype_name(options.x_dtype));
  }
  const layer::Roles roles = layer::choose_roles(spec, mesh, options.plan, options.machine);
  LayerPlan plan = layer::plan_traffic(spec, mesh.sizes, roles, options, batch_invariant());
  plan.roles = layer::role_names(roles);
  plan.time = layer::call_cost(spec, mesh.sizes, roles, options, plan);

  LayerSpec outline = spec;
  std::vector<layer::PlacedWeight> weights = layer::expert_placements(outline, roles);
  const Placements whole(roles.size());
  weights.insert(weights.end(), {{"router", &outline.router, whole},
                                 {"logit_bias", &outline.routing.logit_bias, whole},
                                 {"select_bias", &outline.routing.select_bias, whole},
                                 {"shared_router", &outline.shared_router, whole},
                                 {"latent_in", &outline.latent_in, whole},
                                 {"latent_out", &outline.latent_out, whole}});
  for (const auto& [name, tensor, placements] : weights) {
    if (!tensor->defined()) continue;
    SpmdTensor& entry = plan.weights.emplace_back(
        spmd::report(name, spmd::spec_of(*tensor, placements), mesh.sizes, placements));
    const spmd::Box largest =
        spmd::box_at(entry.shape, mesh.sizes, placements, Shape(roles.size(), 0));
    entry.local_bytes = dist::view_box(*tensor, spmd::whole_box(entry.shape), largest).nbytes();
  }
  return plan;
}

}  // namespace moemesh
