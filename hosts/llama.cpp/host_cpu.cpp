#include "host_cpu.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <cstring>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace moemesh::llama {
namespace {

// llama.cpp gives its thread pool to the CPU back end alone, through a function that it looks up
// by name before each graph. We pass that call on and note the back end. Without it, a second
// team of threads would compete with the host's spinning ones.
constexpr const char* kSetThreadpool = "ggml_backend_cpu_set_threadpool";

void* (*original_lookup)(ggml_backend_reg_t, const char*) = nullptr;
void (*original_set_threadpool)(ggml_backend_t, ggml_threadpool_t) = nullptr;
thread_local ggml_backend_t just_prepared = nullptr;

void set_threadpool(ggml_backend_t backend, ggml_threadpool_t pool) {
  original_set_threadpool(backend, pool);
  just_prepared = backend;
}

void watch_for_threadpools(ggml_backend_reg_t cpu) {
  original_set_threadpool = reinterpret_cast<decltype(original_set_threadpool)>(
      ggml_backend_reg_get_proc_address(cpu, kSetThreadpool));
  if (original_set_threadpool == nullptr) return;
  original_lookup = cpu->iface.get_proc_address;
  cpu->iface.get_proc_address = [](ggml_backend_reg_t reg, const char* name) {
    return std::strcmp(name, kSetThreadpool) == 0 ? reinterpret_cast<void*>(set_threadpool)
                                                  : original_lookup(reg, name);
  };
}

ggml_backend_reg_t registry_of(ggml_backend_t backend) { return backend->device->reg; }

}  // namespace

HostCpu::HostCpu()
    : own_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)),
      backend_(own_.get()),
      context_(ggml_init({ggml_tensor_overhead() + ggml_graph_overhead_custom(1, false), nullptr,
                          /*no_alloc=*/true})) {
  if (!own_) throw std::runtime_error("ggml has no CPU back end");
  static std::once_flag watching;
  std::call_once(watching, watch_for_threadpools, registry_of(backend_));

  const auto run_job = [](ggml_tensor*, int thread, int /*threads*/, void* user) {
    Job& job = *static_cast<Job*>(user);
    if (thread < job.workers) job.work(job.argument);
    if (thread == 0) job.has_run = true;
  };
  // Every thread takes part in every job, since OpenMP is slow to change a team's size.
  job_graph_ = ggml_new_graph_custom(context_.get(), 1, false);
  ggml_build_forward_expand(
      job_graph_, ggml_custom_4d(context_.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, run_job,
                                 GGML_N_TASKS_MAX, &job_));
}

void HostCpu::prepare(int threads) {
  backend_ = just_prepared != nullptr ? std::exchange(just_prepared, nullptr) : own_.get();
  if (is_adopted()) return;
  const auto set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(
      ggml_backend_reg_get_proc_address(registry_of(backend_), "ggml_backend_set_n_threads"));
  set_threads(backend_, threads);
}

void HostCpu::execute(void* user, int32_t workers, moemesh_work work, void* job) {
  HostCpu& self = *static_cast<HostCpu*>(user);
  self.job_ = {workers, work, job, false};
  // An abort is reported only after the node has run, and ggml's next split meets it again.
  ggml_backend_graph_compute(self.backend_, self.job_graph_);
  if (!self.job_.has_run) work(job);
}

ggml_status HostCpu::compute(const ggml_cgraph& graph, int begin, int end) {
  ggml_cgraph part = graph;
  part.nodes += begin;
  part.n_nodes = end - begin;
  part.uid = 0;
  return ggml_backend_graph_compute(backend_, &part);
}

}  // namespace moemesh::llama
