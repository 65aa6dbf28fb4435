// The public functions of the host's ggml that we call. All have been there since April 2025.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "abi.h"

namespace moemesh::llama::ggml {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parts of declarations.
#define MOEMESH_GGML_FUNCTIONS(F)                                                             \
  F(Context*, init, InitParams)                                                               \
  F(void, free, Context*)                                                                     \
  F(size_t, tensor_overhead)                                                                  \
  F(Tensor*, get_first_tensor, Context*)                                                      \
  F(Tensor*, get_next_tensor, Context*, Tensor*)                                              \
  F(size_t, nbytes, const Tensor*)                                                            \
  F(size_t, row_size, int32_t, int64_t)                                                       \
  F(bool, is_contiguous, const Tensor*)                                                       \
  F(const char*, type_name, int32_t)                                                          \
  F(const char*, op_desc, const Tensor*)                                                      \
  F(Tensor*, new_tensor_2d, Context*, int32_t, int64_t, int64_t)                              \
  F(Tensor*, view_1d, Context*, Tensor*, int64_t, size_t)                                     \
  F(Tensor*, add, Context*, Tensor*, Tensor*)                                                 \
  F(Tensor*, scale, Context*, Tensor*, float)                                                 \
  F(Tensor*, custom_4d, Context*, int32_t, int64_t, int64_t, int64_t, int64_t, Tensor**, int, \
    CustomOp, int, void*)                                                                     \
  F(Tensor*, set_name, Tensor*, const char*)                                                  \
  F(void, set_input, Tensor*)                                                                 \
  F(void, set_output, Tensor*)                                                                \
  F(size_t, graph_overhead_custom, size_t, bool)                                              \
  F(Graph*, new_graph_custom, Context*, size_t, bool)                                         \
  F(void, build_forward_expand, Graph*, Tensor*)                                              \
  F(void, graph_add_node, Graph*, Tensor*)                                                    \
  F(Tensor**, graph_nodes, Graph*)                                                            \
  F(int, graph_n_nodes, Graph*)                                                               \
  F(int, graph_size, Graph*)                                                                  \
  F(size_t, backend_dev_count)                                                                \
  F(Device*, backend_dev_get, size_t)                                                         \
  F(int, backend_dev_type, Device*)                                                           \
  F(void, backend_dev_memory, Device*, size_t*, size_t*)                                      \
  F(Registry*, backend_dev_backend_reg, Device*)                                              \
  F(Backend*, backend_dev_init, Device*, const char*)                                         \
  F(BufferType*, backend_dev_buffer_type, Device*)                                            \
  F(bool, backend_dev_supports_op, Device*, const Tensor*)                                    \
  F(bool, backend_dev_supports_buft, Device*, BufferType*)                                    \
  F(bool, backend_dev_offload_op, Device*, const Tensor*)                                     \
  F(void*, backend_reg_get_proc_address, Registry*, const char*)                              \
  F(Device*, backend_get_device, Backend*)                                                    \
  F(int, backend_graph_compute_async, Backend*, Graph*)                                       \
  F(void, backend_free, Backend*)                                                             \
  F(BufferType*, backend_cpu_buffer_type)                                                     \
  F(const char*, backend_buft_name, BufferType*)                                              \
  F(Buffer*, backend_buft_alloc_buffer, BufferType*, size_t)                                  \
  F(size_t, backend_buft_get_alignment, BufferType*)                                          \
  F(bool, backend_buft_is_host, BufferType*)                                                  \
  F(Device*, backend_buft_get_device, BufferType*)                                            \
  F(Buffer*, backend_cpu_buffer_from_ptr, void*, size_t)                                      \
  F(BufferType*, backend_buffer_get_type, Buffer*)                                            \
  F(void*, backend_buffer_get_base, Buffer*)                                                  \
  F(size_t, backend_buffer_get_size, Buffer*)                                                 \
  F(bool, backend_buffer_is_host, Buffer*)                                                    \
  F(int, backend_buffer_get_usage, Buffer*)                                                   \
  F(void, backend_buffer_set_usage, Buffer*, int)                                             \
  F(int, backend_buffer_init_tensor, Buffer*, Tensor*)                                        \
  F(void, backend_buffer_clear, Buffer*, uint8_t)                                             \
  F(void, backend_buffer_free, Buffer*)                                                       \
  F(int, backend_tensor_alloc, Buffer*, Tensor*, void*)                                       \
  F(void, backend_tensor_set, Tensor*, const void*, size_t, size_t)                           \
  F(void, backend_tensor_get, const Tensor*, void*, size_t, size_t)                           \
  F(void, backend_tensor_memset, Tensor*, uint8_t, size_t, size_t)                            \
  F(int, backend_sched_get_n_backends, Scheduler*)                                            \
  F(Backend*, backend_sched_get_backend, Scheduler*, int)                                     \
  F(Backend*, backend_sched_get_tensor_backend, Scheduler*, Tensor*)                          \
  F(size_t, backend_sched_get_buffer_size, Scheduler*, Backend*)                              \
  F(bool, backend_sched_alloc_graph, Scheduler*, Graph*)                                      \
  F(void, backend_sched_set_eval_callback, Scheduler*, void*, void*)

#define MOEMESH_DECLARE(Result, name, ...) inline Result (*name)(__VA_ARGS__) = nullptr;
MOEMESH_GGML_FUNCTIONS(MOEMESH_DECLARE)
#undef MOEMESH_DECLARE
// NOLINTEND(bugprone-macro-parentheses)

/// Finds them all in a library and those that it needs. Throws if one is missing.
void load_functions(void* library);

/// A back end's own way to compute a graph. It returns a status.
using Compute = std::function<int(Graph*)>;

struct FreeContext {
  void operator()(Context* context) const { free(context); }
};
using OwnedContext = std::unique_ptr<Context, FreeContext>;

/// With room for this many tensors without data, and for a graph of `nodes`.
OwnedContext make_context(size_t tensors, size_t nodes);

/// Such as BLAS. Its number differs between versions, but it alone works in the CPU's own buffers.
inline bool is_accelerator(Device* device) {
  return backend_dev_buffer_type(device) == backend_cpu_buffer_type();
}

inline std::span<Tensor* const> nodes_of(Graph* graph) {
  return {graph_nodes(graph), static_cast<size_t>(graph_n_nodes(graph))};
}

}  // namespace moemesh::llama::ggml
