#include "mesh.h"

#include <functional>
#include <numeric>

#include "workload.h"

namespace moemesh::cli {
namespace {

int64_t ranks_of(const MeshShape& mesh) {
  return std::accumulate(mesh.sizes.begin(), mesh.sizes.end(), int64_t{1}, std::multiplies());
}

}  // namespace

void join_ranks(const LayerOptions& options) {
  checking("--mesh", [&] { mesh_of(options); });
}

std::optional<ProcessMesh> mesh_of(const LayerOptions& options) {
  if (options.mesh.empty()) return std::nullopt;
  const MeshShape mesh = parse_mesh(options.mesh);
  return ProcessMesh(mesh.sizes, mesh.names);
}

bool reports(const LayerOptions& options) { return options.mesh.empty() || rank() == 0; }

std::vector<double> from_all_ranks(const std::optional<ProcessMesh>& mesh, double own) {
  if (!mesh) return {own};
  const Tensor all = from_local(Tensor::view(&own, {1}, DType::Float64), *mesh,
                                Placements(mesh->ndim(), Shard(0)), {mesh->size()})
                         .full();
  return {all.data<double>(), all.data<double>() + all.numel()};
}

Json mesh_json(const MeshShape& mesh, const std::vector<std::string>& plan) {
  return {{"shape", mesh.sizes}, {"names", mesh.names}, {"ranks", ranks_of(mesh)}, {"plan", plan}};
}

void print_mesh(const MeshShape& mesh, const std::vector<std::string>& plan) {
  print_field("mesh", fmt::format("{} ({} rank{}){}{}", mesh_text(mesh), ranks_of(mesh),
                                  ranks_of(mesh) == 1 ? "" : "s", plan.empty() ? "" : " as ",
                                  joined(plan)));
}

}  // namespace moemesh::cli
