// What each dim of a mesh does for a layer. Pure functions of shapes and formats.
#pragma once

#include <string_view>
#include <vector>

#include "moemesh/layer.h"
#include "moemesh/placement.h"

namespace moemesh::layer {

enum class Role : uint8_t {
  Experts,   // "ep": each rank has some experts, and all the tokens
  Exchange,  // "ep-a2a": each rank has some experts and some tokens
  Width,     // "tp": each rank has a slice of every expert
  Data,      // "dp": each rank has some tokens, and all the experts
};

using Roles = std::vector<Role>;

std::vector<std::string> role_names(const Roles& roles);
void check_plan(std::string_view plan);
constexpr bool splits_tokens(Role role) { return role == Role::Exchange || role == Role::Data; }

/// Dims named ep, tp or dp keep that role, and `plan` settles the others.
Roles choose_roles(const LayerSpec& spec, const MeshShape& mesh, std::string_view plan,
                   const Machine& machine);

/// The product of the mesh dims that have a role.
double ranks_in(Role wanted, const Roles& roles, const Shape& mesh);

/// Those of routed gate and up, and those of down. A stack without a down is split by experts.
std::pair<Placements, Placements> ffn_placements(const ExpertWeights& experts, const Roles& roles);

struct PlacedWeight {
  std::string_view name;
  Tensor* tensor;
  Placements placements;
};

/// The tensors of `spec` that are there and that ranks share out. The others stay whole.
std::vector<PlacedWeight> expert_placements(LayerSpec& spec, const Roles& roles);

}  // namespace moemesh::layer
