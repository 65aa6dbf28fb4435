#include "expert_buffer.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "buffers.h"
#include "moemesh/gguf_names.h"
#include "node_kinds.h"
#include "ranks.h"
#include "settings.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

/// The model that this thread is loading.
struct Loading {
  int64_t experts_per_token = 1;
  std::map<std::string, int64_t> other_bytes;  // by name, since llama.cpp may ask twice
  std::vector<Tensor*> stacks;
};
thread_local Loading loading;

/// The tensors that are cut alike. `gate` is `up` where they are fused.
struct Stacks {
  Tensor* gate = nullptr;
  Tensor* up = nullptr;
  Tensor* down = nullptr;
};

/// The stacks that llama.cpp's names put beside `down`, if their shapes agree.
std::optional<Stacks> network_of(Tensor* down, std::span<Tensor* const> stacks) {
  const gguf::Name down_name = gguf::Name::read(down->name.data());
  const gguf::FfnStems* stems = down_name.stacked_network();
  if (stems == nullptr || down_name.stem != stems->down) return std::nullopt;
  const auto beside = [&](std::string_view stem, int64_t halves) -> Tensor* {
    const std::string name = down_name.with(stem).text();
    const auto found = std::ranges::find_if(stacks, [&](const Tensor* stack) {
      return stack->name.data() == name && stack->ne[0] == down->ne[1] &&
             stack->ne[1] == halves * down->ne[0] && stack->ne[2] == down->ne[2];
    });
    return found == stacks.end() ? nullptr : *found;
  };
  if (Tensor* both = beside(stems->gate_up, 2)) return Stacks{both, both, down};
  Tensor* up = beside(stems->up, 1);
  return up == nullptr ? std::nullopt : std::optional(Stacks{beside(stems->gate, 1), up, down});
}

std::vector<Stacks> group_stacks(std::vector<Tensor*> stacks) {
  std::vector<Stacks> groups;
  for (Tensor* stack : stacks) {
    if (const auto network = network_of(stack, stacks)) groups.push_back(*network);
  }
  for (const Stacks& group : groups) {
    for (Tensor* stack : {group.gate, group.up, group.down}) std::erase(stacks, stack);
  }
  for (Tensor* stack : stacks) groups.push_back({.up = stack});
  return groups;
}

std::vector<moemesh_experts> reserve_on_ranks(std::span<const Stacks> groups) {
  std::vector<OwnedWeights> owned;
  std::vector<moemesh_experts> outlines;
  for (const auto& [gate, up, down] : groups) {
    const auto outline = [&](const Tensor* stack, bool is_half) -> moemesh_weights* {
      if (stack == nullptr) return nullptr;
      Tensor shape = *stack;
      shape.data = nullptr;
      if (is_half) shape.ne[1] /= 2;
      return owned.emplace_back(borrow(shape)).get();
    };
    outlines.push_back({outline(gate, gate == up), outline(up, gate == up), outline(down, false)});
  }
  char summary[512] = "";
  moemesh_spread_options options = moemesh_spread_options_default();
  options.plan = plan_name();
  options.top_k = loading.experts_per_token;
  for (const auto& [name, bytes] : loading.other_bytes) options.other_bytes += bytes;
  if (packing() == Packing::Auto) options.layout = -1;
  if (packing() == Packing::Fast) options.layout = MOEMESH_LAYOUT_FAST;
  options.summary = summary;
  options.summary_bytes = sizeof summary;
  std::vector<moemesh_experts> spread(groups.size());
  check(moemesh_experts_spread(outlines.data(), std::ssize(outlines), &options, spread.data()));
  std::fprintf(stderr, "moemesh: experts on %s\n", summary);
  return spread;
}

void spread_experts(std::vector<Tensor*> stacks) {
  take_ranks();
  const std::vector<Stacks> groups = group_stacks(std::move(stacks));
  auto group = groups.begin();
  for (const moemesh_experts& handles : reserve_on_ranks(groups)) {
    const auto [gate, up, down] = *group++;
    const auto add = [](Tensor* stack, moemesh_weights* first, moemesh_weights* second) {
      weight_store().add_spread(
          *stack, std::make_unique<Packed>(*stack, OwnedWeights(first), OwnedWeights(second)));
    };
    if (gate != nullptr) add(gate, handles.gate, gate == up ? handles.up : nullptr);
    if (gate != up) add(up, handles.up, nullptr);
    if (down != nullptr) add(down, handles.down, nullptr);
  }
}

/// The plan needs all of a model's stacks, so it waits for the one that ends the buffer.
int place_stack(ggml::Buffer* buffer, Tensor* stack) {
  if (stack->view_src != nullptr) return ggml::kSuccess;
  const bool is_placed = succeeds("cannot spread the experts", [&] {
    const char* base = static_cast<char*>(ggml::backend_buffer_get_base(buffer));
    if (stack->data == base) loading.stacks.clear();
    loading.stacks.push_back(stack);
    const size_t end = static_cast<char*>(stack->data) - base + ggml::nbytes(stack);
    if (end + ggml::backend_buft_get_alignment(ranks_type()) <=
        ggml::backend_buffer_get_size(buffer))
      return;
    spread_experts(std::move(loading.stacks));
    loading = {};
  });
  return is_placed ? ggml::kSuccess : ggml::kAllocationFailed;
}

ggml::Buffer* allocate_on_ranks(ggml::BufferType* type, size_t bytes) {
  // ggml wants an address for each tensor, although nothing is there. No process can map these.
  static std::atomic<uintptr_t> next_address{uintptr_t{1} << 62};
  const uintptr_t base = next_address.fetch_add((bytes / 64 + 1) * 64);
  auto* address = reinterpret_cast<void*>(base);  // NOLINT(performance-no-int-to-ptr)
  ggml::Buffer* buffer = reinterpret_cast<OwnType*>(type)->make_buffer(address, bytes);
  const ggml::BufferSlots& slots = *ggml::buffer_slots;
  // The CPU's other functions would touch those addresses.
  const auto get_base = slots.get_base.in(buffer);
  std::fill_n(reinterpret_cast<void**>(buffer), slots.type.word, nullptr);
  slots.get_base.in(buffer) = get_base;
  slots.init_tensor.in(buffer) = place_stack;
  slots.get_tensor.in(buffer) = read_through_store;
  slots.set_tensor.in(buffer) = [](ggml::Buffer*, Tensor* stack, const void* data, size_t offset,
                                   size_t count) {
    succeeds("cannot hand weights to the ranks", [&] {
      weight_store().write_spread(stack->root(), stack->view_offs + offset, data, count);
    });
  };
  slots.clear.in(buffer) = [](ggml::Buffer*, uint8_t) {};
  ggml::slots.free_buffer.in(buffer) = [](ggml::Buffer* self) { weight_store().forget(self); };
  return buffer;
}

}  // namespace

ggml::BufferType* ranks_type() {
  if (!has_ranks() || !ggml::buffer_slots) return nullptr;
  static OwnType type("moemesh_ranks", allocate_on_ranks);
  return type.get();
}

bool belongs_on_ranks(const Tensor& node, const Tensor& weights) {
  if (&weights == node.src[0] && op_of(node) == Op::MulMatId && is_product(node)) {
    loading.experts_per_token = node.ne[1];
    return true;
  }
  loading.other_bytes[weights.name.data()] = static_cast<int64_t>(ggml::nbytes(&weights));
  return false;
}

}  // namespace moemesh::llama
