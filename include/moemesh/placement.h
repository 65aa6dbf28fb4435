#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "moemesh/export.h"

namespace moemesh {

/// How the ranks along one mesh dim hold a tensor: a Shard, Replicate or Partial.
struct Placement {
  enum class Kind : uint8_t { Replicate, Shard, Partial };

  Kind kind = Kind::Replicate;
  int dim = 0;          ///< Of a Shard: the tensor dim that is split.
  int64_t granule = 1;  ///< Of a Shard: the split counts in units of this many indices.

  [[nodiscard]] constexpr bool is_replicate() const { return kind == Kind::Replicate; }
  [[nodiscard]] constexpr bool is_shard() const { return kind == Kind::Shard; }
  [[nodiscard]] constexpr bool is_partial() const { return kind == Kind::Partial; }
  [[nodiscard]] constexpr bool splits(int tensor_dim) const {
    return is_shard() && dim == tensor_dim;
  }

  bool operator==(const Placement&) const = default;
};

/// Each rank holds one piece of a dim, cut as numpy.array_split cuts: the first pieces are the
/// longer ones, and the last may be empty. A later mesh dim cuts the pieces of an earlier one.
struct Shard : Placement {
  constexpr explicit Shard(int tensor_dim, int64_t unit = 1)
      : Placement{Kind::Shard, tensor_dim, unit} {}
};

/// Each rank holds the same values.
struct Replicate : Placement {
  constexpr Replicate() : Placement{Kind::Replicate} {}
};

/// Each rank holds one term, and the value is their sum.
struct Partial : Placement {
  constexpr Partial() : Placement{Kind::Partial} {}
};

/// One placement for each mesh dim.
using Placements = std::vector<Placement>;

/// For each tensor dim, the mesh dims that split it.
using DimsMapping = std::vector<std::vector<int>>;

MOEMESH_API DimsMapping dims_mapping(const Placements& placements, int tensor_ndim);

/// The inverse of dims_mapping. `partial` lists the mesh dims that hold terms.
MOEMESH_API Placements placements_from(const DimsMapping& mapping, const std::vector<int>& partial,
                                       int mesh_ndim);

/// "[S(0), R, P]"; a granule shows as "S(1/256)".
MOEMESH_API std::string placements_text(const Placements& placements);

/// Takes placements_text's form, with or without the brackets: "S0,R" will do.
MOEMESH_API Placements parse_placements(std::string_view text);

}  // namespace moemesh
