// llama.cpp's KV caches and recurrent states, whose heads the slices hold. Its reads pull from them
// and its writes push, so slots, saved sessions and shifts need know nothing of that.
#pragma once

#include <algorithm>
#include <vector>

#include "library.h"

namespace moemesh::llama {

/// Of a tensor that is no view.
bool is_state(const Tensor& tensor);

/// Calls visit(state) once for each that the node reads or writes.
template <class Visit>
void for_each_state(const Tensor& node, const Visit& visit) {
  std::vector<const Tensor*> seen;
  const auto see = [&](const Tensor* source) {
    if (source == nullptr || source->count() == 0 || !is_state(source->root())) return;
    if (std::ranges::count(seen, &source->root()) == 0) visit(*seen.emplace_back(&source->root()));
  };
  see(node.view_src);
  std::ranges::for_each(node.src, see);
}

/// Whether we write the rows of a cache of this type. Our other encoders search for the best scale,
/// which takes too long there.
bool can_set_rows(int32_t type);

/// Call it before a program takes the state. Once it cannot be cut, it stays in llama.cpp's memory.
void hold_state(const Tensor& state, bool can_be_cut);
[[nodiscard]] bool may_move(const Tensor& state);

/// These two stand around one of ggml's own nodes.
void borrow_state(const Tensor& state);
void return_state(const Tensor& state, bool has_changed);

/// Lets a new buffer be cleared without touching its pages, which rank 0 may have no room for.
void clear_lazily(ggml::Buffer* buffer);

/// The buffer is about to be freed.
void forget_states(ggml::Buffer* buffer);

}  // namespace moemesh::llama
