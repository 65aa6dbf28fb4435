// Placements and mesh shapes as text, and as dims mappings.
#include "moemesh/placement.h"

#include <algorithm>
#include <charconv>

#include "core/check.h"
#include "moemesh/mesh.h"
#include "spmd/layout.h"

namespace moemesh {
namespace {

/// The comma-separated items of `text`, without spaces and brackets.
std::vector<std::string> comma_items(std::string_view text) {
  std::vector<std::string> items(1);
  for (const char letter : text) {
    if (letter == ',') {
      items.emplace_back();
    } else if (std::string_view(" []()").find(letter) == std::string_view::npos) {
      items.back() += letter;
    }
  }
  return items;
}

template <class Integer>
bool read_integer(std::string_view text, Integer& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size();
}

Placement parse_placement(std::string_view item) {
  if (item == "R") return Replicate();
  if (item == "P") return Partial();
  Shard shard(0);
  const size_t slash = item.find('/');
  if (!item.starts_with('S') || !read_integer(item.substr(0, slash).substr(1), shard.dim) ||
      (slash != std::string_view::npos && !read_integer(item.substr(slash + 1), shard.granule))) {
    fail("expected a placement such as R, P, S0 or S1/256; got '{}'", item);
  }
  return shard;
}

}  // namespace

DimsMapping dims_mapping(const Placements& placements, int tensor_ndim) {
  if (tensor_ndim < 0) fail("dims_mapping: tensor_ndim must be 0 or more; got {}", tensor_ndim);
  DimsMapping mapping(tensor_ndim);
  for (int dim = 0; dim < tensor_ndim; ++dim) {
    for (size_t mesh_dim = 0; mesh_dim < placements.size(); ++mesh_dim) {
      const Placement& placement = placements[mesh_dim];
      if (placement.splits(dim) || placement.splits(dim - tensor_ndim)) {
        mapping[dim].push_back(static_cast<int>(mesh_dim));
      }
    }
  }
  return mapping;
}

Placements placements_from(const DimsMapping& mapping, const std::vector<int>& partial,
                           int mesh_ndim) {
  if (mesh_ndim < 0) fail("placements_from: mesh_ndim must be 0 or more; got {}", mesh_ndim);
  Placements placements(mesh_ndim);
  const auto place = [&](int mesh_dim, Placement placement) {
    if (mesh_dim < 0 || mesh_dim >= mesh_ndim) {
      fail("dims_mapping and partial must name mesh dims below {}; got {}", mesh_ndim, mesh_dim);
    }
    if (!placements[mesh_dim].is_replicate()) {
      fail("dims_mapping and partial may name each mesh dim once; got {} twice", mesh_dim);
    }
    placements[mesh_dim] = placement;
  };
  for (size_t dim = 0; dim < mapping.size(); ++dim) {
    if (!std::is_sorted(mapping[dim].begin(), mapping[dim].end())) {
      fail("the mesh dims that split tensor dim {} must come in ascending order", dim);
    }
    for (const int mesh_dim : mapping[dim]) place(mesh_dim, Shard(static_cast<int>(dim)));
  }
  for (const int mesh_dim : partial) place(mesh_dim, Partial());
  return placements;
}

std::string placements_text(const Placements& placements) {
  std::string text = "[";
  for (const Placement& placement : placements) {
    if (text.size() > 1) text += ", ";
    if (!placement.is_shard()) {
      text += placement.is_partial() ? 'P' : 'R';
    } else if (placement.granule == 1) {
      text += fmt::format("S({})", placement.dim);
    } else {
      text += fmt::format("S({}/{})", placement.dim, placement.granule);
    }
  }
  return text + "]";
}

Placements parse_placements(std::string_view text) {
  Placements placements;
  for (const std::string& item : comma_items(text)) placements.push_back(parse_placement(item));
  return placements;
}

MeshShape parse_mesh(std::string_view text) {
  MeshShape mesh;
  for (const std::string& item : comma_items(text)) {
    const size_t equals = item.find('=');
    const bool named = equals != std::string::npos;
    if (!read_integer(named ? item.substr(equals + 1) : item, mesh.sizes.emplace_back())) {
      fail("expected a mesh such as 4, 2,2 or ep=2,tp=2; got '{}'", text);
    }
    mesh.names.push_back(named ? item.substr(0, equals) : "");
  }
  spmd::check_mesh(mesh);
  return mesh;
}

std::string mesh_text(const MeshShape& mesh) {
  std::string text;
  for (size_t dim = 0; dim < mesh.sizes.size(); ++dim) {
    if (dim > 0) text += ',';
    if (dim < mesh.names.size() && !mesh.names[dim].empty()) text += mesh.names[dim] + '=';
    text += std::to_string(mesh.sizes[dim]);
  }
  return text;
}

}  // namespace moemesh
