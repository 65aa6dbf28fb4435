#include "fit.h"

#include <algorithm>
#include <span>
#include <vector>

#include "caches.h"
#include "expert_buffer.h"
#include "moemesh/gguf_names.h"
#include "ranks.h"

namespace moemesh::llama {
namespace {

struct Asked {
  size_t shares = 0;
  size_t of_experts = 0;  ///< Their buffer is of no device that --fit counts.
};

thread_local Asked asked;

moemesh_slices describe_slices() {
  take_ranks();
  moemesh_slices slices{};
  check(moemesh_slices_describe(&slices));
  return slices;
}

/// Into how many parts a tensor can surely be cut.
int64_t parts_of(const Tensor& tensor, bool has_values) {
  constexpr int64_t kLargestHead = 256;
  const std::string_view name = tensor.name.data();
  if (!is_state(tensor)) {
    const gguf::Name weights = gguf::Name::read(name);
    const bool is_whole =
        weights.role() == MOEMESH_ROLE_AS_NEEDED || weights.stem == gguf::kEmbedding;
    return is_whole ? 1 : tensor.count();
  }
  // A cache without values is latent, and every head reads all of it.
  const bool is_cut = can_set_rows(tensor.type) && (has_values || name.starts_with("cache_s_"));
  return is_cut ? std::max<int64_t>(tensor.ne[0] / kLargestHead, 1) : 1;
}

}  // namespace

size_t share_of_buffer(ggml::Context* tensors, ggml::BufferType* type, size_t bytes) {
  if (ranks_type() == nullptr || (type != ranks_type() && type != ggml::backend_cpu_buffer_type()))
    return bytes;
  std::vector<const Tensor*> own;
  for (Tensor* next = ggml::get_first_tensor(tensors); next != nullptr;
       next = ggml::get_next_tensor(tensors, next)) {
    if (next->view_src == nullptr && next->count() > 0) own.push_back(next);
  }
  const bool has_values = std::ranges::any_of(own, [](const Tensor* tensor) {
    return is_state(*tensor) &&
           std::string_view(tensor->name.data()).find("v_l") != std::string_view::npos;
  });
  const int64_t ranks = describe_slices().ranks;
  for (const Tensor* tensor : own) {
    const int64_t parts = parts_of(*tensor, has_values);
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
