#include "caches.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "buffers.h"

namespace moemesh::llama {
namespace {

using ggml::Buffer;
using ggml::buffer_slots;

struct State {
  std::span<char> memory;
  bool can_be_cut = true;
  std::atomic<bool> is_away{false};
  OwnedWeights spread = {};

  void read(const char* place, void* bytes, size_t count) const {
    check(moemesh_weights_read(nullptr, spread.get(), place - memory.data(), bytes,
                               static_cast<int64_t>(count)));
  }

  void write(const char* place, const void* bytes, size_t count) const {
    check(moemesh_weights_write(nullptr, spread.get(), place - memory.data(), bytes,
                                static_cast<int64_t>(count)));
  }

  void fill(const char* place, uint8_t byte, size_t count) const {
    const std::vector<uint8_t> bytes(std::min<size_t>(count, 4 << 20), byte);
    for (size_t done = 0; done < count; done += bytes.size())
      write(place + done, bytes.data(), std::min(bytes.size(), count - done));
  }

  void fetch() const {
    if (is_away) read(memory.data(), memory.data(), memory.size());
  }
};

using StatesByAddress = std::map<const char*, std::shared_ptr<State>>;

struct Table {
  std::mutex mutex;
  StatesByAddress states;
};

Table& table() {
  static auto* const all = new Table();  // The host frees contexts during exit.
  return *all;
}

std::shared_ptr<State> state_at(const void* address) {
  const std::lock_guard lock(table().mutex);
  const auto* place = static_cast<const char*>(address);
  auto found = table().states.upper_bound(place);
  if (found == table().states.begin()) return nullptr;
  --found;
  return place < std::to_address(found->second->memory.end()) ? found->second : nullptr;
}

StatesByAddress states_in(Buffer* buffer) {
  const auto* base = static_cast<const char*>(ggml::backend_buffer_get_base(buffer));
  const std::lock_guard lock(table().mutex);
  return {table().states.lower_bound(base),
          table().states.lower_bound(base + ggml::backend_buffer_get_size(buffer))};
}

/// Calls away(state, place) if the slices hold that place of the tensor, and else here(place).
template <class Away, class Here>
void reach(const Tensor* tensor, size_t offset, Away away, Here here) {
  char* place = static_cast<char*>(tensor->data) + offset;
  succeeds("cannot reach the cache", [&] {
    const std::shared_ptr<State> state = state_at(place);
    state && state->is_away ? away(*state, place) : here(place);
  });
}

void clear(Buffer* buffer, uint8_t byte) {
  succeeds("cannot clear the cache", [&] {
    fill_lazily(ggml::backend_buffer_get_base(buffer), byte, ggml::backend_buffer_get_size(buffer));
    for (const auto& [address, state] : states_in(buffer)) {
      if (state->is_away) state->fill(address, byte, state->memory.size());
    }
  });
}

void hook_states(Buffer* buffer) {
  buffer_slots->get_tensor.in(buffer) = [](Buffer*, const Tensor* tensor, void* bytes,
                                           size_t offset, size_t count) {
    reach(
        tensor, offset, [&](const State& state, char* place) { state.read(place, bytes, count); },
        [&](char* place) { std::memcpy(bytes, place, count); });
  };
  buffer_slots->set_tensor.in(buffer) = [](Buffer*, Tensor* tensor, const void* bytes,
                                           size_t offset, size_t count) {
    reach(
        tensor, offset, [&](const State& state, char* place) { state.write(place, bytes, count); },
        [&](char* place) { std::memcpy(place, bytes, count); });
  };
  buffer_slots->memset_tensor.in(buffer) = [](Buffer*, Tensor* tensor, uint8_t byte, size_t offset,
                                              size_t count) {
    reach(
        tensor, offset, [&](const State& state, char* place) { state.fill(place, byte, count); },
        [&](char* place) { std::memset(place, byte, count); });
  };
  buffer_slots->clear.in(buffer) = clear;
}

}  // namespace

bool is_state(const Tensor& tensor) {
  const std::string_view name = tensor.name.data();
  return tensor.op == 0 &&
         (name.starts_with("cache_") || name.find("_state_") != std::string_view::npos) &&
         (tensor.flags & ggml::kInputFlag) == 0 && !is_model_weight(tensor);
}

bool can_set_rows(int32_t type) {
  return std::ranges::count(
             std::array{ggml::kFloat32, ggml::kFloat16, ggml::kBFloat16, ggml::kQ8_0}, type) > 0;
}

void hold_state(const Tensor& state, bool can_be_cut) {
  std::shared_ptr<State> held = state_at(state.data);
  if (held && (can_be_cut || !held->can_be_cut)) return;
  if (held) {
    held->fetch();
    held->is_away = false;
    held->spread = nullptr;
  }
  const bool is_hidden = hide(state.buffer);
  if (is_hidden) hook_states(state.buffer);
  const std::span memory(static_cast<char*>(state.data), ggml::nbytes(&state));
  held = std::make_shared<State>();
  held->memory = memory;
  held->can_be_cut = can_be_cut && is_hidden;
  const auto row = static_cast<int64_t>(state.nb[1]);
  const moemesh_array rows{memory.data(), MOEMESH_UINT8, 2, {std::ssize(memory) / row, row}, {}};
  moemesh_memory_options options = moemesh_memory_options_default();
  options.role = held->can_be_cut ? MOEMESH_ROLE_STATE : MOEMESH_ROLE_FIXED;
  options.user = held.get();
  options.on_move = [](void* user, int32_t is_away) {
    State& moved = *static_cast<State*>(user);
    moved.is_away = is_away != 0;
    if (moved.is_away) release_pages(moved.memory.data(), moved.memory.size());
  };
  held->spread = spread_memory(rows, options);
  const std::lock_guard lock(table().mutex);
  table().states[memory.data()] = held;
}

bool may_move(const Tensor& state) {
  const std::shared_ptr<State> held = state_at(state.data);
  return !held || held->can_be_cut;
}

void borrow_state(const Tensor& state) {
  if (const std::shared_ptr<State> held = state_at(state.data)) held->fetch();
}

void return_state(const Tensor& state, bool has_changed) {
  const std::shared_ptr<State> held = state_at(state.data);
  if (!held || !held->is_away) return;
  const std::span<char> memory = held->memory;
  if (has_changed) held->write(memory.data(), memory.data(), memory.size());
  release_pages(memory.data(), memory.size());
}

void clear_lazily(Buffer* buffer) { buffer_slots->clear.in(buffer) = clear; }

void forget_states(Buffer* buffer) {
  const StatesByAddress gone = states_in(buffer);
  const std::lock_guard lock(table().mutex);
  for (const auto& [address, state] : gone) table().states.erase(address);
}

}  // namespace moemesh::llama
