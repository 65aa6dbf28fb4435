// Which part of a tensor each rank of a mesh holds. A mesh is only its sizes here.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "moemesh/mesh.h"
#include "moemesh/placement.h"
#include "moemesh/tensor.h"

namespace moemesh::spmd {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  [[nodiscard]] bool contains(int64_t index) const { return index >= begin && index < end; }
  bool operator==(const Range&) const = default;
};

/// One range for each tensor dim.
using Box = std::vector<Range>;

/// What the rules and the cost model know of a tensor.
struct Spec {
  bool defined = false;
  Shape shape;
  DType dtype = DType::Float32;
  Shape granules;  ///< Each dim can only be cut at multiples of these.
  Placements placements;
};

Spec spec_of(const Tensor& tensor, Placements placements);

void check_mesh(const MeshShape& mesh);
int64_t mesh_size(const Shape& mesh);
Shape coordinate_at(const Shape& mesh, int64_t position);
int64_t position_of(const Shape& mesh, const Shape& coordinate);

/// The coordinates that differ from `origin` only along `mesh_dims`, in row-major order.
std::vector<Shape> coordinates_along(const Shape& mesh, const Shape& origin,
                                     const std::vector<int>& mesh_dims);

/// Piece `index` of `parts`, as numpy.array_split cuts the range's units of `granule`.
Range split(Range range, int64_t parts, int64_t index, int64_t granule = 1);

Range range_at(int64_t size, int dim, const Shape& mesh, const Placements& placements,
               const Shape& coordinate);
Box box_at(const Shape& shape, const Shape& mesh, const Placements& placements,
           const Shape& coordinate);
Box whole_box(const Shape& shape);
Box intersect(const Box& first, const Box& second);
Shape box_shape(const Box& box);
int64_t box_numel(const Box& box);
/// Whether `held` has all the values of `wanted`, of which there may be none.
bool covers(const Box& held, const Box& wanted);

/// The first dim that `placements` would cut inside one of the tensor's granules, or -1. Cuts that
/// the tensor already has do not count: a piece that was packed on its own may start anywhere.
int first_bad_cut(const Spec& tensor, const Shape& mesh, const Placements& placements);

/// Throws if the tensor's format cannot hold Partial terms and `placements` has some.
void check_terms(std::string_view op, const Tensor& tensor, const Placements& placements);

/// `placements` with negative dims resolved. Throws in the name of `op` if they do not suit.
Placements checked_placements(std::string_view op, const Tensor& tensor, const Shape& mesh,
                              Placements placements, const Placements& current = {});

inline bool has_partial(const Placements& placements) {
  return std::any_of(placements.begin(), placements.end(),
                     [](const Placement& placement) { return placement.is_partial(); });
}

/// The mesh dims along which several ranks hold the same piece.
std::vector<int> dims_with_copies(const Shape& mesh, const Placements& placements);

/// `placements` with Replicate for each Partial.
Placements without_terms(Placements placements);

/// The dtype of the pieces. Half-precision terms are float32, so that none rounds or overflows.
DType local_dtype(DType dtype, const Placements& placements);

int64_t bytes_of(int64_t values, DType dtype);

}  // namespace moemesh::spmd
