// What ggml's scheduler knows and a back end does not: the whole graph, and who else computes it.
#pragma once

#include "library.h"

namespace moemesh::llama {

/// Runs place(), which is ggml's own splitting and allocating of the graph, and returns its result.
bool watch_placement(ggml::Scheduler* scheduler, ggml::Graph* graph,
                     const std::function<bool()>& place);

void note_callback(ggml::Scheduler* scheduler, bool has_callback);

}  // namespace moemesh::llama
