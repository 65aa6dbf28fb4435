#include "fit.h"

#include <algorithm>
#include <map>
#include <string>

#include "caches.h"
#include "expert_buffer.h"
#include "moemesh/gguf_names.h"
#include "node_kinds.h"
#include "ranks.h"

namespace moemesh::llama {
namespace {

struct Asked {
  size_t shares = 0;
  size_t of_experts = 0;  ///< Their buffer is of no device that --fit counts.
};

thread_local Asked asked;
thread_local std::map<std::string, int64_t, std::less<>> heads_of_caches;

moemesh_slices describe_slices() {
  take_ranks();
  moemesh_slices slices{};
  check(moemesh_slices_describe(&slices));
  return slices;
}

/// Into how many parts a tensor can surely be cut.
int64_t parts_of(const Tensor& tensor) {
  const std::string_view name = tensor.name.data();
  if (!is_state(tensor)) {
    const gguf::Name weights = gguf::Name::read(name);
    const bool is_whole =
        weights.role() == MOEMESH_ROLE_AS_NEEDED || weights.stem == gguf::kEmbedding;
    return is_whole ? 1 : tensor.count();
  }
  if (name.starts_with("cache_s_")) return tensor.ne[0];
  const auto heads = heads_of_caches.find(name);
  return heads != heads_of_caches.end() && can_set_rows(tensor.type) ? heads->second : 1;
}

}  // namespace

void note_heads(const Tensor& node) {
  if (op_of(node) != Op::Attention) return;
  for (const Tensor* cache : {node.src[1], node.src[2]})
    heads_of_caches[cache->root().name.data()] = cache->ne[2];
}

size_t share_of_buffer(ggml::Context* tensors, ggml::BufferType* type, size_t bytes) {
  if (ranks_type() == nullptr || (type != ranks_type() && type != ggml::backend_cpu_buffer_type()))
    return bytes;
  const int64_t ranks = describe_slices().ranks;
  for (Tensor* tensor = ggml::get_first_tensor(tensors); tensor != nullptr;
       tensor = ggml::get_next_tensor(tensors, tensor)) {
    if (tensor->view_src != nullptr || tensor->count() == 0) continue;
    const int64_t parts = parts_of(*tensor);
    const int64_t elsewhere = parts - (parts + ranks - 1) / ranks;
    bytes -= static_cast<size_t>(static_cast<double>(ggml::nbytes(tensor)) *
                                 static_cast<double>(elsewhere) / static_cast<double>(parts));
  }
  asked.shares += bytes;
  if (type == ranks_type()) asked.of_experts += bytes;
  return bytes;
}

size_t memory_for_shares(size_t total) {
  const auto [shares, of_experts] = std::exchange(asked, {});
  if (shares == 0) return total;
  // Another rank may have less, as may ranks that share a host.
  const auto least = static_cast<size_t>(describe_slices().least_memory);
  if (shares > least / 4 * 3) total = std::min(total, least);
  return total - std::min(total, of_experts);
}

}  // namespace moemesh::llama
