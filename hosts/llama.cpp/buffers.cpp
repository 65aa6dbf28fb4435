#include "buffers.h"

#include <cstring>
#include <map>
#include <mutex>

#include "caches.h"
#include "devices.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

using ggml::Buffer;
using ggml::buffer_slots;

constexpr size_t kAlignment = 32;  // the least that ggml's buffers have

struct Watched {
  Mapping mapping;
  Buffer* twin = nullptr;
  void (*free)(Buffer*) = nullptr;
  bool is_hooked = false;
};

struct Watchlist {
  std::mutex mutex;
  std::map<Buffer*, Watched> buffers;
  std::map<Buffer*, Buffer*> behind_twins;
};

Watchlist& watchlist() {
  static auto* const list = new Watchlist();  // The host frees models during exit.
  return *list;
}

/// A LoRA adapter takes the type of the weights that it adapts.
Buffer* allocate_plain(ggml::BufferType* /*type*/, size_t bytes) {
  return ggml::backend_buft_alloc_buffer(ggml::backend_cpu_buffer_type(), bytes);
}

OwnType& hidden_type() {
  static OwnType type("moemesh", allocate_plain);
  return type;
}

/// Null if the access cannot go ahead.
char* for_writing(const Tensor& tensor) {
  const bool is_ready =
      succeeds("cannot unpack weights", [&] { weight_store().note(tensor, Access::Write); });
  return is_ready ? static_cast<char*>(tensor.data) : nullptr;
}

void hook_accesses(Buffer* buffer) {
  buffer_slots->get_tensor.in(buffer) = read_through_store;
  buffer_slots->set_tensor.in(buffer) = [](Buffer*, Tensor* tensor, const void* bytes,
                                           size_t offset, size_t count) {
    if (char* data = for_writing(*tensor)) std::memcpy(data + offset, bytes, count);
  };
  buffer_slots->memset_tensor.in(buffer) = [](Buffer*, Tensor* tensor, uint8_t byte, size_t offset,
                                              size_t count) {
    if (char* data = for_writing(*tensor)) std::memset(data + offset, byte, count);
  };
  buffer_slots->clear.in(buffer) = [](Buffer* self, uint8_t byte) {
    weight_store().forget(self);
    std::memset(ggml::backend_buffer_get_base(self), byte, ggml::backend_buffer_get_size(self));
  };
}

void free_watched(Buffer* buffer) {
  forget_states(buffer);
  weight_store().forget(buffer);
  std::unique_lock lock(watchlist().mutex);
  const Watched watched = watchlist().buffers.extract(buffer).mapped();
  watchlist().behind_twins.erase(watched.twin);
  lock.unlock();
  ggml::backend_buffer_free(watched.twin);
  if (watched.free != nullptr) watched.free(buffer);
}

/// Under the list's mutex.
Watched& watched_entry(Buffer* buffer) {
  Watchlist& list = watchlist();
  if (const auto twin = list.behind_twins.find(buffer); twin != list.behind_twins.end()) {
    buffer = twin->second;
  }
  if (const auto found = list.buffers.find(buffer); found != list.buffers.end()) {
    return found->second;
  }
  const Mapping mapping =
      mapping_of(ggml::backend_buffer_get_base(buffer), ggml::backend_buffer_get_size(buffer));
  Watched& watched = list.buffers.emplace(buffer, Watched{mapping}).first->second;
  watched.free = std::exchange(ggml::slots.free_buffer.in(buffer), free_watched);
  return watched;
}

bool has_type(const Tensor& tensor, bool (*holds)(ggml::BufferType*)) {
  return tensor.buffer != nullptr && holds(ggml::backend_buffer_get_type(tensor.buffer));
}

const char* name_of_own_type(ggml::BufferType* type) {
  return reinterpret_cast<const OwnType*>(type)->name();
}

}  // namespace

OwnType::OwnType(const char* name, Allocate allocate) : name_(name) {
  buffer_slots->get_name.in(get()) = name_of_own_type;
  buffer_slots->get_alignment.in(get()) = [](ggml::BufferType*) { return kAlignment; };
  buffer_slots->device.in(get()) = cpu_device();
  ggml::slots.alloc_buffer.in(get()) = allocate;
}

Buffer* OwnType::make_buffer(void* base, size_t bytes) {
  Buffer* buffer = ggml::backend_cpu_buffer_from_ptr(base, bytes);
  buffer_slots->type.in(buffer) = get();
  return buffer;
}

bool is_own(ggml::BufferType* type) {
  return buffer_slots && buffer_slots->get_name.in(type) == name_of_own_type;
}

bool is_model_weight(const Tensor& tensor) {
  return tensor.buffer != nullptr &&
         ggml::backend_buffer_get_usage(tensor.buffer) == ggml::kWeightsUsage;
}

bool is_reachable(const Tensor& tensor) {
  return tensor.buffer == nullptr || has_type(tensor, ggml::backend_buft_is_host) ||
         has_type(tensor, is_own);
}

bool is_on_ranks(const Tensor& tensor) {
  return has_type(
      tensor, [](ggml::BufferType* type) { return is_own(type) && type != hidden_type().get(); });
}

void read_through_store(Buffer* /*buffer*/, const Tensor* tensor, void* bytes, size_t offset,
                        size_t count) {
  succeeds("cannot unpack weights", [&] { weight_store().read(*tensor, offset, bytes, count); });
}

bool can_watch(Buffer* buffer) {
  if (!buffer_slots) {
    return ggml::backend_buffer_is_host(buffer) && mapping_of_buffer(buffer) == Mapping::File;
  }
  return ggml::backend_buffer_is_host(buffer) ||
         ggml::backend_buffer_get_type(buffer) == hidden_type().get();
}

void watch(Buffer* buffer) {
  const std::lock_guard lock(watchlist().mutex);
  Watched& watched = watched_entry(buffer);
  if (watched.mapping == Mapping::File || std::exchange(watched.is_hooked, true)) return;
  hook_accesses(buffer);
}

Mapping mapping_of_buffer(Buffer* buffer) {
  const std::lock_guard lock(watchlist().mutex);
  return watched_entry(buffer).mapping;
}

bool hide(Buffer* buffer) {
  const std::lock_guard lock(watchlist().mutex);
  const bool is_private = watched_entry(buffer).mapping == Mapping::Private;
  ggml::BufferType*& type = buffer_slots->type.in(buffer);
  if (is_private && type == ggml::backend_cpu_buffer_type()) type = hidden_type().get();
  return type == hidden_type().get();
}

Buffer* hidden_twin_of(Buffer* buffer) {
  const std::lock_guard lock(watchlist().mutex);
  Watched& watched = watched_entry(buffer);
  if (watched.twin != nullptr) return watched.twin;
  watched.twin = hidden_type().make_buffer(ggml::backend_buffer_get_base(buffer),
                                           ggml::backend_buffer_get_size(buffer));
  ggml::backend_buffer_set_usage(watched.twin, ggml::kWeightsUsage);
  hook_accesses(watched.twin);
  watchlist().behind_twins[watched.twin] = buffer;
  return watched.twin;
}

}  // namespace moemesh::llama
