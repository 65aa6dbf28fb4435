#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "dist/collective.h"
#include "dist/key.h"
#include "dist/step.h"
#include "moemesh/mesh.h"
#include "spmd/layout.h"

namespace moemesh {

struct ProcessMesh::Grid {
  MeshShape shape;
  std::vector<int> ranks;
  std::vector<int> positions;  // of each rank of the world; -1 outside the mesh
};

ProcessMesh::ProcessMesh(Shape shape, std::vector<std::string> names, std::vector<int> ranks) {
  Grid grid{{std::move(shape), std::move(names)}, std::move(ranks), {}};
  spmd::check_mesh(grid.shape);
  const std::string text = mesh_text(grid.shape);
  const int64_t size = spmd::mesh_size(grid.shape.sizes);
  const int world = world_size();
  if (grid.ranks.empty()) {
    if (size != world) {
      fail("ProcessMesh: mesh {} needs {} ranks, but the job has {}; start it with mpirun -n {}{}",
           text, size, world, size, size < world ? ", or list the mesh's ranks" : "");
    }
    grid.ranks.resize(size);
    std::iota(grid.ranks.begin(), grid.ranks.end(), 0);
  }
  if (std::ssize(grid.ranks) != size) {
    fail("ProcessMesh: mesh {} needs {} ranks; got {}", text, size, grid.ranks.size());
  }
  grid.positions.assign(world, -1);
  for (int position = 0; position < size; ++position) {
    const int member = grid.ranks[position];
    if (member < 0 || member >= world) {
      fail("ProcessMesh: ranks must be from 0 to {}; got {}", world - 1, member);
    }
    if (grid.positions[member] >= 0) fail("ProcessMesh: ranks must differ; got {} twice", member);
    grid.positions[member] = position;
  }
  grid_ = std::make_shared<const Grid>(std::move(grid));
}

const Shape& ProcessMesh::shape() const { return grid_->shape.sizes; }
const std::vector<std::string>& ProcessMesh::names() const { return grid_->shape.names; }
const std::vector<int>& ProcessMesh::ranks() const { return grid_->ranks; }

std::optional<Shape> ProcessMesh::coordinate(int rank) const {
  if (rank < 0 || rank >= std::ssize(grid_->positions) || grid_->positions[rank] < 0) return {};
  return spmd::coordinate_at(shape(), grid_->positions[rank]);
}

bool ProcessMesh::operator==(const ProcessMesh& other) const {
  return grid_ == other.grid_ || (shape() == other.shape() && ranks() == other.ranks());
}

void barrier(const ProcessMesh& mesh) {
  run_together(mesh, "barrier", [] {});
}

void run_together(const std::optional<ProcessMesh>& mesh, std::string_view op,
                  const std::function<void()>& work) {
  if (!mesh || !mesh->coordinate(rank())) return work();
  dist::in_step(mesh->ranks(), op, [&] {
    work();
    dist::Key key;
    key << op << mesh->ranks();
    dist::meet({op, "", key.fingerprint()}, mesh->ranks());
  });
}

}  // namespace moemesh
