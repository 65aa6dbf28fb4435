#include "spmd/layout.h"

#include "core/check.h"
#include "core/formats.h"

namespace moemesh::spmd {

Spec spec_of(const Tensor& tensor, Placements placements) {
  Spec spec{tensor.defined(), tensor.shape(), tensor.dtype(), {}, std::move(placements)};
  for (int dim = 0; dim < tensor.ndim(); ++dim) spec.granules.push_back(tensor.granule(dim));
  return spec;
}

void check_mesh(const MeshShape& mesh) {
  constexpr int64_t kMostRanks = 1 << 16;
  constexpr size_t kMostDims = 16;
  const Shape& sizes = mesh.sizes;
  if (sizes.empty() || sizes.size() > kMostDims ||
      *std::min_element(sizes.begin(), sizes.end()) < 1 || checked_numel(sizes) > kMostRanks) {
    fail("a mesh needs 1 to {} dims of size 1 or more, and at most {} ranks; got {}", kMostDims,
         kMostRanks, shape_text(sizes));
  }
  if (!mesh.names.empty() && mesh.names.size() != sizes.size()) {
    fail("mesh {} needs {} names; got {}", shape_text(sizes), sizes.size(), mesh.names.size());
  }
  for (const std::string& name : mesh.names) {
    if (!name.empty() && std::count(mesh.names.begin(), mesh.names.end(), name) > 1) {
      fail("the names of a mesh's dims must differ; got '{}' twice", name);
    }
  }
}

int64_t mesh_size(const Shape& mesh) { return checked_numel(mesh); }

Shape coordinate_at(const Shape& mesh, int64_t position) {
  Shape coordinate(mesh.size());
  for (size_t dim = mesh.size(); dim-- > 0; position /= mesh[dim]) {
    coordinate[dim] = position % mesh[dim];
  }
  return coordinate;
}

int64_t position_of(const Shape& mesh, const Shape& coordinate) {
  int64_t position = 0;
  for (size_t dim = 0; dim < mesh.size(); ++dim) position = position * mesh[dim] + coordinate[dim];
  return position;
}

std::vector<Shape> coordinates_along(const Shape& mesh, const Shape& origin,
                                     const std::vector<int>& mesh_dims) {
  Shape sizes;
  for (const int mesh_dim : mesh_dims) sizes.push_back(mesh[mesh_dim]);
  std::vector<Shape> coordinates(mesh_size(sizes), origin);
  for (size_t member = 0; member < coordinates.size(); ++member) {
    const Shape inner = coordinate_at(sizes, static_cast<int64_t>(member));
    for (size_t dim = 0; dim < inner.size(); ++dim)
      coordinates[member][mesh_dims[dim]] = inner[dim];
  }
  return coordinates;
}

Range split(Range range, int64_t parts, int64_t index, int64_t granule) {
  if (range.size() == 0) return range;
  granule = std::min(granule, range.size());
  const int64_t units = ceil_div(range.size(), granule);
  const auto edge = [&](int64_t piece) {
    const int64_t units_before = piece * (units / parts) + std::min(piece, units % parts);
    return std::min(range.begin + units_before * granule, range.end);
  };
  return {edge(index), edge(index + 1)};
}

Range range_at(int64_t size, int dim, const Shape& mesh, const Placements& placements,
               const Shape& coordinate) {
  Range range{0, size};
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    if (!placements[mesh_dim].splits(dim)) continue;
    range = split(range, mesh[mesh_dim], coordinate[mesh_dim], placements[mesh_dim].granule);
  }
  return range;
}

Box box_at(const Shape& shape, const Shape& mesh, const Placements& placements,
           const Shape& coordinate) {
  Box box(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    box[dim] = range_at(shape[dim], static_cast<int>(dim), mesh, placements, coordinate);
  }
  return box;
}

Box whole_box(const Shape& shape) { return box_at(shape, {}, {}, {}); }

Box intersect(const Box& first, const Box& second) {
  Box common(first.size());
  for (size_t dim = 0; dim < first.size(); ++dim) {
    common[dim].begin = std::max(first[dim].begin, second[dim].begin);
    common[dim].end = std::max(common[dim].begin, std::min(first[dim].end, second[dim].end));
  }
  return common;
}

Shape box_shape(const Box& box) {
  Shape shape(box.size());
  for (size_t dim = 0; dim < box.size(); ++dim) shape[dim] = box[dim].size();
  return shape;
}

int64_t box_numel(const Box& box) {
  int64_t numel = 1;
  for (const Range& range : box) numel *= range.size();
  return numel;
}

bool covers(const Box& held, const Box& wanted) {
  return box_numel(intersect(held, wanted)) == box_numel(wanted);
}

int first_bad_cut(const Spec& tensor, const Shape& mesh, const Placements& placements) {
  for (const Placement& placement : placements) {
    if (!placement.is_shard()) continue;
    const int64_t granule = tensor.granules[placement.dim];
    const auto same_cut = [&](const Placement& now, const Placement& next) {
      return now == next || !(now.splits(placement.dim) || next.splits(placement.dim));
    };
    if (placement.granule % granule == 0 ||
        std::equal(tensor.placements.begin(), tensor.placements.end(), placements.begin(),
                   placements.end(), same_cut)) {
      continue;
    }
    const int64_t size = tensor.shape[placement.dim];
    for (int64_t position = 0; position < mesh_size(mesh); ++position) {
      const int64_t cut =
          range_at(size, placement.dim, mesh, placements, coordinate_at(mesh, position)).end;
      if (cut % granule != 0 && cut != size) return placement.dim;
    }
  }
  return -1;
}

void check_terms(std::string_view op, const Tensor& tensor, const Placements& placements) {
  if (has_partial(placements) && !tensor.storage().is_plain()) {
    fail("{}: {} cannot be Partial, since its terms cannot be added", op, describe(tensor));
  }
}

Placements checked_placements(std::string_view op, const Tensor& tensor, const Shape& mesh,
                              Placements placements, const Placements& current) {
  if (placements.size() != mesh.size()) {
    fail("{}: placements must have one entry for each dim of mesh {}; got {}", op, shape_text(mesh),
         placements_text(placements));
  }
  for (Placement& placement : placements) {
    if (!placement.is_shard()) {
      placement = Placement{placement.kind};
      continue;
    }
    if (placement.dim < -tensor.ndim() || placement.dim >= tensor.ndim()) {
      fail("{}: placements shard dim {}, which {} lacks", op, placement.dim, describe(tensor));
    }
    if (placement.granule < 1) {
      fail("{}: a Shard's granule must be 1 or more; got {}", op, placement.granule);
    }
    if (placement.dim < 0) placement.dim += tensor.ndim();
  }
  check_terms(op, tensor, placements);
  if (const int dim = first_bad_cut(spec_of(tensor, current), mesh, placements); dim >= 0) {
    fail(
        "{0}: dim {1} of {2} can only be cut at multiples of {3}, which {4} on mesh {5} does not "
        "do; use Shard({1}, granule={3})",
        op, dim, describe(tensor), tensor.granule(dim), placements_text(placements),
        shape_text(mesh));
  }
  return placements;
}

std::vector<int> dims_with_copies(const Shape& mesh, const Placements& placements) {
  std::vector<int> mesh_dims;
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    if (placements[mesh_dim].is_replicate() && mesh[mesh_dim] > 1) {
      mesh_dims.push_back(static_cast<int>(mesh_dim));
    }
  }
  return mesh_dims;
}

Placements without_terms(Placements placements) {
  std::replace(placements.begin(), placements.end(), Placement(Partial()), Placement(Replicate()));
  return placements;
}

DType local_dtype(DType dtype, const Placements& placements) {
  return is_float(dtype) && has_partial(placements) ? DType::Float32 : dtype;
}

int64_t bytes_of(int64_t values, DType dtype) {
  return values / format_of(dtype).block_values * format_of(dtype).block_bytes;
}

}  // namespace moemesh::spmd
