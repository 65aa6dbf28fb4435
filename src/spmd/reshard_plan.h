// The steps that lead from one set of placements to another, and the bytes that they send.
#pragma once

#include <string_view>
#include <vector>

#include "spmd/layout.h"

namespace moemesh::spmd {

enum class Move : uint8_t {
  Slice,          // each rank keeps a part of what it has
  ZeroFill,       // each value stays on one rank, and the other terms are zero
  AllGather,      // each rank gets the others' pieces
  AllToAll,       // each rank gets the parts of the others' pieces that fall in its new one
  ReduceScatter,  // the same, from every term, and adds them
  AllReduce,
};

std::string_view move_name(Move move);

struct ReshardStep {
  Move move;
  Placements to;
  std::vector<int> mesh_dims;  ///< Ranks that differ only along these form one group.
  int64_t bytes = 0;           ///< Sent by all ranks together, separate scales aside.
};

/// At most four steps, whatever the mesh: what shrinks the pieces, an all-reduce, what grows them,
/// and new terms. Mesh dims whose pieces stay as they are take part in none, and a step in which
/// no rank would send anything is a Slice. Ranks still meet over an empty tensor, since one that
/// wrongly has no tokens must not leave the others waiting.
std::vector<ReshardStep> plan_reshard(const Spec& tensor, const Shape& mesh, const Placements& to);

}  // namespace moemesh::spmd
