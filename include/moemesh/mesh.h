#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moemesh/export.h"
#include "moemesh/tensor.h"

namespace moemesh {

/// This process's place among those that mpirun started; without mpirun, 0 of 1. The first call
/// of either joins MPI. Unless the host program has initialised MPI, every rank must make one.
MOEMESH_API int rank();
MOEMESH_API int world_size();

/// The rank that a launcher has given this process, without joining MPI; none if it is alone.
MOEMESH_API std::optional<int> announced_rank();

/// How long a rank waits for another before it throws CommunicationError. The default is
/// MOEMESH_TIMEOUT, else 300.
MOEMESH_API void set_timeout(double seconds);
MOEMESH_API double timeout();

/// The sizes and names of a mesh's dims. It needs no ranks.
struct MeshShape {
  Shape sizes;
  std::vector<std::string> names = {};  ///< One for each dim, where "" is no name; or none.
};

/// Takes "4", "2,2" and "ep=2,tp=2".
MOEMESH_API MeshShape parse_mesh(std::string_view text);
MOEMESH_API std::string mesh_text(const MeshShape& mesh);

/// Ranks arranged as an n-dimensional grid, in row-major order. Copies are cheap.
class MOEMESH_API ProcessMesh {
 public:
  /// Without `ranks`, the mesh must hold the whole world.
  explicit ProcessMesh(Shape shape, std::vector<std::string> names = {},
                       std::vector<int> ranks = {});

  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] const std::vector<std::string>& names() const;
  [[nodiscard]] const std::vector<int>& ranks() const;
  [[nodiscard]] int ndim() const { return static_cast<int>(shape().size()); }
  [[nodiscard]] int size() const { return static_cast<int>(ranks().size()); }

  /// Where a rank lies in the grid, if it does.
  [[nodiscard]] std::optional<Shape> coordinate(int rank) const;

  /// Meshes are equal when they arrange the same ranks in the same way, whatever their names.
  bool operator==(const ProcessMesh& other) const;

 private:
  struct Grid;
  std::shared_ptr<const Grid> grid_;
};

/// Returns once every rank of the mesh has called it.
MOEMESH_API void barrier(const ProcessMesh& mesh);

/// Runs `work`, and if it throws on any rank of the mesh, throws on all in the name of `op`.
/// `work` may make calls on the mesh. Without a mesh, or outside it, this only runs `work`.
MOEMESH_API void run_together(const std::optional<ProcessMesh>& mesh, std::string_view op,
                              const std::function<void()>& work);

}  // namespace moemesh
