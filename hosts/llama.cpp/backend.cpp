#include "backend.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <memory>

#include "calls.h"
#include "claims.h"
#include "device.h"
#include "host_cpu.h"
#include "ranks.h"
#include "read_ahead.h"
#include "report.h"

namespace moemesh::llama {
namespace {

class Backend {
 public:
  Backend() {
    moemesh_context_options options = moemesh_context_options_default();
    options.threads = GGML_DEFAULT_N_THREADS;
    options.executor = HostCpu::execute;
    options.user = &cpu_;
    moemesh_context* context = nullptr;
    check(moemesh_context_create(&options, &context));
    context_.reset(context);
  }

  void set_threads(int threads) {
    cpu_.prepare(threads);
    check_threads(threads);
    check(moemesh_context_set_threads(context_.get(), threads));
    // llama.cpp has scheduled its graph by now.
    if (cpu_.is_adopted() && final_node_ == nullptr) report_.print();
  }

  /// A fused layer reads its inputs when its last node is due, so ggml must not reuse them before.
  void keep_inputs(const ggml_cgraph& split, const ggml_backend_graph_optimize_params& allocator) {
    final_node_ = split.nodes[split.n_nodes - 1];
    for (const ExpertLayer& layer : find_expert_layers(split)) {
      for (ggml_tensor* input :
           {layer.x, layer.ids, layer.routing_weights, layer.gate.scale, layer.gate.bias,
            layer.up.scale, layer.up.bias, layer.down.scale, layer.down.bias}) {
        if (input == nullptr) continue;
        allocator.add_alloc_dep(allocator.user_data, input, split.nodes[layer.last_node]);
      }
    }
  }

  ggml_status compute(const ggml_cgraph& graph) {
    // Only a whole split has a uid. Anything else has not been through keep_inputs(), or was cut
    // for a callback, which may read any node.
    const bool may_fuse = graph.uid != 0;
    if (!may_fuse) report_.note_callback();
    int next = 0;
    for (const ExpertLayer& layer :
         may_fuse ? find_expert_layers(graph) : std::vector<ExpertLayer>()) {
      const ggml_status status = compute_nodes(graph, next, layer.first_node);
      if (status != GGML_STATUS_SUCCESS) return status;
      compute_layer(layer, *graph.nodes[layer.last_node]);
      next = layer.last_node + 1;
    }
    const ggml_status status = compute_nodes(graph, next, graph.n_nodes);
    if (graph.n_nodes > 0 && graph.nodes[graph.n_nodes - 1] == final_node_) report_.print();
    return status;
  }

 private:
  void compute_layer(const ExpertLayer& layer, const ggml_tensor& result) {
    report_.count_layer(layer);
    if (ggml_is_empty(&result)) return;
    const ggml_tensor* gate = layer.gate.weights == layer.up.weights ? nullptr : layer.gate.weights;
    read_ahead_.request(*layer.ids, {gate, layer.up.weights, layer.down.weights});
    run_expert_layer(context_.get(), layer, result);
  }

  void compute_product(const ggml_tensor& node) {
    if ((node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0) return;
    report_.count_product(node);
    if (ggml_is_empty(&node)) return;
    if (node.op == GGML_OP_MUL_MAT) return run_dense_product(context_.get(), node);
    read_ahead_.request(*node.src[2], {node.src[0]});
    run_expert_product(context_.get(), node);
  }

  /// The products one by one, and each run of other nodes through ggml.
  ggml_status compute_nodes(const ggml_cgraph& graph, int next, int end) {
    while (next < end) {
      const ggml_tensor& node = *graph.nodes[next];
      if (ggml_op_is_empty(node.op)) {
        ++next;
      } else if (is_product(node)) {
        compute_product(node);
        ++next;
      } else {
        const int begin = next;
        while (next < end && !is_product(*graph.nodes[next])) ++next;
        const ggml_status status = cpu_.compute(graph, begin, next);
        if (status != GGML_STATUS_SUCCESS) return status;
      }
    }
    return GGML_STATUS_SUCCESS;
  }

  HostCpu cpu_;
  std::unique_ptr<moemesh_context, void (*)(moemesh_context*)> context_{nullptr,
                                                                        moemesh_context_free};
  ReadAhead read_ahead_;
  Report report_;
  /// The end of our last split in the graph that was scheduled last.
  const ggml_tensor* final_node_ = nullptr;
};

Backend& state_of(ggml_backend_t backend) { return *static_cast<Backend*>(backend->context); }

ggml_backend_i backend_calls() {
  ggml_backend_i calls{};
  calls.get_name = [](ggml_backend_t) { return "moemesh"; };
  calls.free = [](ggml_backend_t backend) {
    delete &state_of(backend);
    delete backend;
  };
  calls.graph_optimize = [](ggml_backend_t backend, ggml_cgraph* split,
                            ggml_backend_graph_optimize_params* allocator) {
    if (split->n_nodes > 0) state_of(backend).keep_inputs(*split, *allocator);
  };
  calls.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
    ggml_status status = GGML_STATUS_FAILED;
    succeeds("cannot compute", [&] { status = state_of(backend).compute(*graph); });
    return status;
  };
  return calls;
}

}  // namespace

ggml_backend_t create_backend() {
  static ggml_guid guid = {'m', 'o', 'e', 'm', 'e', 's', 'h'};
  ggml_backend_t backend = nullptr;
  succeeds("cannot start", [&] {
    auto state = std::make_unique<Backend>();
    backend = new ggml_backend{&guid, backend_calls(), device(), state.release()};
  });
  return backend;
}

void set_threads(ggml_backend_t backend, int threads) {
  succeeds("cannot set the threads", [&] { state_of(backend).set_threads(threads); });
}

}  // namespace moemesh::llama
