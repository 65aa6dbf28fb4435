// What turns ggml's nodes into steps. Each gives nothing for a form that the library lacks.
#pragma once

#include <cmath>

#include "../steps.h"

namespace moemesh::llama {

inline bool is(const Tensor* node, Op op) { return node != nullptr && op_of(*node) == op; }

inline bool is_floats(const Tensor* tensor, int64_t ne0, int64_t ne1, int64_t ne2) {
  return tensor->type == ggml::kFloat32 && tensor->ne == std::array<int64_t, 4>{ne0, ne1, ne2, 1};
}

/// The node whose values the tensor has, all of them and in their order. Else null.
inline const Tensor* whole_of(const Tensor* tensor) {
  const Tensor& root = tensor->root();
  const bool is_whole =
      tensor->view_offs == 0 && tensor->count() == root.count() && ggml::is_contiguous(tensor);
  return is_whole ? &root : nullptr;
}

/// Row-major values of the tensor's type, from `offset` bytes into it.
moemesh_array array_at(const Tensor& tensor, size_t offset, std::initializer_list<int64_t> shape);

// ---- One node ----

std::optional<Step> match_product(const Tensor& node);
std::optional<Step> match_arithmetic(const Tensor& node);
std::optional<Step> match_function(const Tensor& node);
std::optional<Step> match_copy(const Tensor& node);
std::optional<Step> match_concat(const Tensor& node);
std::optional<Step> match_get_rows(const Tensor& node);
std::optional<Step> match_set_rows(const Tensor& node);
std::optional<Step> match_rope(const Tensor& node);
std::optional<Step> match_attention(const Tensor& node);
std::optional<Step> match_convolution(const Tensor& node);
std::optional<Step> match_recurrence(const Tensor& node);

// ---- Several nodes, of which this is the last ----

using Fusion = std::optional<Step> (*)(const Tensor& node, const Uses& uses);

enum class Weighting { Output, Input, None };

template <Weighting How>
std::optional<Step> fuse_experts(const Tensor& node, const Uses& uses);
std::optional<Step> fuse_slot_sum(const Tensor& node, const Uses& uses);
std::optional<Step> fuse_routing(const Tensor& node, const Uses& uses);
std::optional<Step> fuse_convolution(const Tensor& node, const Uses& uses);
std::optional<Step> fuse_recurrence(const Tensor& node, const Uses& uses);
std::optional<Step> fuse_norm(const Tensor& node, const Uses& uses);
std::optional<Step> fuse_gate(const Tensor& node, const Uses& uses);

/// The first that fits is taken.
inline constexpr std::array<Fusion, 9> kFusions = {fuse_experts<Weighting::Output>,
                                                   fuse_experts<Weighting::Input>,
                                                   fuse_experts<Weighting::None>,
                                                   fuse_slot_sum,
                                                   fuse_routing,
                                                   fuse_convolution,
                                                   fuse_recurrence,
                                                   fuse_norm,
                                                   fuse_gate};

}  // namespace moemesh::llama
