#include "scheduler.h"

#include <algorithm>
#include <ranges>

#include "devices.h"

namespace moemesh::llama {
namespace {

/// The CPU is always a scheduler's last back end.
ggml::Backend* cpu_of(ggml::Scheduler* scheduler) {
  return ggml::backend_sched_get_backend(scheduler,
                                         ggml::backend_sched_get_n_backends(scheduler) - 1);
}

bool has_gpu(ggml::Scheduler* scheduler) {
  for (int index = 0; index < ggml::backend_sched_get_n_backends(scheduler) - 1; ++index) {
    ggml::Device* device =
        ggml::backend_get_device(ggml::backend_sched_get_backend(scheduler, index));
    if (device == nullptr || !ggml::is_accelerator(device)) return true;
  }
  return false;
}

}  // namespace

bool watch_placement(ggml::Scheduler* scheduler, ggml::Graph* graph,
                     const std::function<bool()>& place) {
  ggml::Backend* cpu = cpu_of(scheduler);
  Backend* state = state_of(cpu);
  if (state == nullptr) return place();
  Scheduled scheduled{ggml::nodes_of(graph), {}};
  const bool is_seen = succeeds("cannot compute", [&] {
    // Splitting replaces sources by their copies on other devices.
    scheduled.uses = Uses(scheduled.nodes);
    // A later part of the graph, or another device, may read weights that we meet first.
    for (const Tensor* node : scheduled.nodes) {
      if (!is_product(*node)) note_accesses(*node);
    }
  });
  if (!is_seen || !place()) return false;
  const auto last =
      std::find_if(scheduled.nodes.rbegin(), scheduled.nodes.rend(), [&](Tensor* node) {
        return !is_idle(*node) && ggml::backend_sched_get_tensor_backend(scheduler, node) == cpu;
      });
  if (last != scheduled.nodes.rend()) scheduled.last_own_node = *last;
  scheduled.compute_bytes =
      static_cast<int64_t>(ggml::backend_sched_get_buffer_size(scheduler, cpu));
  scheduled.is_beside_gpu = has_gpu(scheduler);
  state->note_schedule(std::move(scheduled));
  return true;
}

void note_callback(ggml::Scheduler* scheduler, bool has_callback) {
  if (Backend* state = state_of(cpu_of(scheduler))) state->note_callback(has_callback);
}

}  // namespace moemesh::llama
