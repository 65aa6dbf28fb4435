// --mesh: what `run` and `bench` do differently on several ranks.
#pragma once

#include <moemesh/moemesh.h>

#include <optional>
#include <string>
#include <vector>

#include "commands.h"
#include "report.h"

namespace moemesh::cli {

/// Throws UsageError, before any long work, unless --mesh fits the ranks that were started.
void join_ranks(const LayerOptions& options);

std::optional<ProcessMesh> mesh_of(const LayerOptions& options);

/// Whether this process prints and writes files. On a mesh, only rank 0 does.
bool reports(const LayerOptions& options);

/// Every rank's `own`. Without a mesh there is one.
std::vector<double> from_all_ranks(const std::optional<ProcessMesh>& mesh, double own);

/// `plan` is empty for an op.
Json mesh_json(const MeshShape& mesh, const std::vector<std::string>& plan);
void print_mesh(const MeshShape& mesh, const std::vector<std::string>& plan);

}  // namespace moemesh::cli
