// ggml's CPU back end, which lends the library its threads and runs the nodes that we do not.
#pragma once

#include <ggml-cpp.h>

#include "library.h"

namespace moemesh::llama {

class HostCpu {
 public:
  HostCpu();

  /// Called before each graph. Adopts the CPU back end that llama.cpp has just prepared on this
  /// thread, and with it the threads, their placement and their priority. Other hosts get a back
  /// end of our own, which shares the threads only if they are OpenMP's.
  void prepare(int threads);

  bool is_adopted() const { return backend_ != own_.get(); }

  /// A moemesh_executor, whose `user` is a HostCpu.
  static void execute(void* user, int32_t workers, moemesh_work work, void* job);

  /// Runs the nodes from `begin` up to `end`.
  ggml_status compute(const ggml_cgraph& graph, int begin, int end);

 private:
  struct Job {
    int32_t workers;
    moemesh_work work;
    void* argument;
    bool has_run;
  };

  ggml_backend_ptr own_;
  ggml_backend_t backend_;
  ggml_context_ptr context_;
  /// One custom node, which runs `job_` on each thread.
  ggml_cgraph* job_graph_;
  Job job_{};
};

}  // namespace moemesh::llama
