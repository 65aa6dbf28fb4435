#include "devices.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <string_view>
#include <tuple>

#include "buffers.h"
#include "caches.h"
#include "expert_buffer.h"
#include "fit.h"
#include "ranks.h"
#include "weight_store.h"

namespace moemesh::llama {
namespace {

using ggml::Device;
using ggml::slots;

/// The functions that we have replaced.
struct Originals {
  ggml::Backend* (*init_backend)(Device*, const char*);
  bool (*supports_op)(Device*, const Tensor*);
  bool (*supports_buft)(Device*, ggml::BufferType*);
  bool (*offload_op)(Device*, const Tensor*);
};

struct HostedBackend {
  std::unique_ptr<Backend> state;
  int (*graph_compute)(ggml::Backend*, ggml::Graph*);
  void (*free)(ggml::Backend*);
};

/// Before weights are loaded, this is all that tells them apart.
using WeightsName = std::tuple<std::string, int32_t, std::array<int64_t, 4>>;

struct Host {
  std::mutex mutex;
  std::map<Device*, Originals> devices;
  std::map<ggml::Backend*, HostedBackend> backends;
  /// Those that ggml would have repacked without us, which keeps a GPU from fetching them.
  std::set<WeightsName> repacked;
  std::atomic<Device*> cpu{nullptr};
  void* (*get_proc_address)(ggml::Registry*, const char*) = nullptr;
  ggml::Buffer* (*alloc_buffer)(ggml::BufferType*, size_t) = nullptr;
  void (*get_memory)(Device*, size_t*, size_t*) = nullptr;
};

Host& host() {
  static auto* const state = new Host();  // The host frees back ends during exit.
  return *state;
}

Originals originals_of(Device* device) {
  const std::lock_guard lock(host().mutex);
  return host().devices.at(device);
}

HostedBackend& hosted(ggml::Backend* backend) {
  const std::lock_guard lock(host().mutex);
  return host().backends.at(backend);
}

WeightsName name_of(const Tensor& weights) {
  return {weights.name.data(), weights.type, weights.ne};
}

/// To choose a place for weights, llama.cpp gives them an empty buffer of each type in turn, and
/// asks whether a node could read them there. Null for any other question.
const Tensor* weights_on_trial(const Tensor& node) {
  const auto* found = std::ranges::find_if(node.src, [](const Tensor* source) {
    return source != nullptr && source->data == nullptr && source->buffer != nullptr &&
           !is_model_weight(*source) && ggml::backend_buffer_get_size(source->buffer) == 0;
  });
  return found == node.src.end() ? nullptr : *found;
}

void note_place(const Tensor& weights, bool would_be_repacked) {
  const std::lock_guard lock(host().mutex);
  host().repacked.erase(name_of(weights));
  if (would_be_repacked) host().repacked.insert(name_of(weights));
}

/// Weights that we multiply by stay in their file's layout, where both sides can read them.
bool cpu_accepts_weights(Device* cpu, const Tensor& node, const Tensor& weights) {
  thread_local WeightsName last_refused;
  ggml::BufferType* type = ggml::backend_buffer_get_type(weights.buffer);
  if (is_own(type)) return belongs_on_ranks(node, weights);
  if (!originals_of(cpu).supports_op(cpu, &node)) return false;
  if (!is_product(node) || !originals_of(cpu).supports_buft(cpu, type)) return true;
  if (!ggml::backend_buft_is_host(type)) {
    last_refused = name_of(weights);
    return false;
  }
  note_place(weights, std::exchange(last_refused, {}) == name_of(weights));
  return true;
}

bool cpu_supports(Device* cpu, const Tensor& node) {
  if (const Tensor* weights = weights_on_trial(node))
    return cpu_accepts_weights(cpu, node, *weights);
  if (ranks_type() != nullptr) note_heads(node);
  // Older versions refuse any source outside the host's memory.
  Tensor plain = node;
  std::array<std::optional<Tensor>, std::tuple_size_v<decltype(node.src)>> copies;
  for (size_t place = 0; place < copies.size(); ++place) {
    const Tensor* source = node.src.at(place);
    if (source == nullptr || source->buffer == nullptr ||
        !is_own(ggml::backend_buffer_get_type(source->buffer))) {
      continue;
    }
    plain.src.at(place) = &copies.at(place).emplace(*source);
    plain.src.at(place)->buffer = nullptr;
  }
  return originals_of(cpu).supports_op(cpu, plain.src == node.src ? &node : &plain);
}

bool other_device_supports(Device* device, const Tensor& node) {
  if (!originals_of(device).supports_op(device, &node)) return false;
  const Tensor* on_trial = weights_on_trial(node);
  if (!is_product(node) || node.src[0]->buffer == nullptr) return true;
  const bool is_in_host_memory = ggml::backend_buffer_is_host(node.src[0]->buffer);
  if (on_trial == nullptr) {
    // BLAS would read the originals, whose pages we have released.
    return !(ggml::is_accelerator(device) && is_in_host_memory && is_model_weight(*node.src[0]));
  }
  if (is_in_host_memory && ranks_type() != nullptr && belongs_on_ranks(node, *on_trial))
    return false;
  note_place(*on_trial, false);
  return true;
}

/// The scheduler asks only the GPUs that it uses, and first when a context is made.
bool offloads(Device* gpu, const Tensor& node) {
  if (!originals_of(gpu).offload_op(gpu, &node)) return false;
  if (!is_product(node)) return true;
  {
    const std::lock_guard lock(host().mutex);
    if (host().repacked.contains(name_of(*node.src[0]))) return false;
  }
  weight_store().note(*node.src[0], Access::GpuRead);
  return true;
}

template <bool (*Answer)(Device*, const Tensor&)>
bool answer(Device* device, const Tensor* node) {
  bool is_yes = false;
  succeeds("cannot place a node", [&] { is_yes = Answer(device, *node); });
  return is_yes;
}

int compute_graph(ggml::Backend* backend, ggml::Graph* graph) {
  Backend* state = state_of(backend);
  return state != nullptr ? state->compute(graph) : hosted(backend).graph_compute(backend, graph);
}

void free_backend(ggml::Backend* backend) {
  std::unique_lock lock(host().mutex);
  const auto freed = host().backends.extract(backend);
  lock.unlock();
  freed.mapped().free(backend);
}

ggml::Backend* init_backend(Device* cpu, const char* parameters) {
  // It is the first call after a load that may fail.
  if (!succeeds("cannot run this model", [] { weight_store().require_intact(); })) return nullptr;
  ggml::Backend* backend = originals_of(cpu).init_backend(cpu, parameters);
  if (backend == nullptr) return nullptr;
  const bool is_ready = succeeds("cannot start", [&] {
    auto& compute = slots.graph_compute.in(backend);
    auto& free = slots.free_backend.in(backend);
    auto state = std::make_unique<Backend>(std::bind_front(compute, backend));
    const std::lock_guard lock(host().mutex);
    host().backends[backend] = {std::move(state), compute, free};
    compute = compute_graph;
    free = free_backend;
  });
  if (!is_ready) ggml::backend_free(backend);
  return is_ready ? backend : nullptr;
}

template <class Function>
Function* original_function(const char* name) {
  return reinterpret_cast<Function*>(
      host().get_proc_address(ggml::backend_dev_backend_reg(cpu_device()), name));
}

constexpr const char* kExtraTypes = "ggml_backend_dev_get_extra_bufts";
constexpr const char* kUseReference = "ggml_backend_cpu_set_use_ref";

ggml::BufferType** extra_types_under_ranks(Device* cpu) {
  static std::vector<ggml::BufferType*> types = [&] {
    std::vector<ggml::BufferType*> list = {ranks_type()};
    auto* original = original_function<ggml::BufferType**(Device*)>(kExtraTypes);
    for (auto** type = original != nullptr ? original(cpu) : nullptr;
         type != nullptr && *type != nullptr; ++type) {
      list.push_back(*type);
    }
    list.push_back(nullptr);
    return list;
  }();
  return types.data();
}

void use_reference(ggml::Backend* backend, bool is_on) {
  original_function<void(ggml::Backend*, bool)>(kUseReference)(backend, is_on);
  if (Backend* state = state_of(backend)) state->note_reference_mode(is_on);
}

void* get_proc_address(ggml::Registry* registry, const char* name) {
  void* original = host().get_proc_address(registry, name);
  const std::string_view wanted = name;
  if (wanted == kUseReference && original != nullptr) return reinterpret_cast<void*>(use_reference);
  if (wanted == kExtraTypes && ranks_type() != nullptr) {
    return reinterpret_cast<void*>(extra_types_under_ranks);
  }
  // Otherwise llama.cpp reads all of a file as it maps it, and rank 0 need not have room for that.
  if (wanted == "ggml_backend_cpu_is_numa" && ranks_type() != nullptr) {
    return reinterpret_cast<void*>(+[] { return true; });
  }
  return original;
}

/// The context's cache and buffers come before packed copies.
ggml::Buffer* alloc_buffer(ggml::BufferType* type, size_t bytes) {
  succeeds("cannot give memory back", [&] {
    weight_store().make_room(static_cast<int64_t>(std::min<size_t>(bytes, INT64_MAX)));
  });
  ggml::Buffer* buffer = host().alloc_buffer(type, bytes);
  if (buffer != nullptr && ranks_type() != nullptr) clear_lazily(buffer);
  return buffer;
}

void get_memory(Device* cpu, size_t* free, size_t* total) {
  host().get_memory(cpu, free, total);
  succeeds("cannot count the ranks' memory", [&] { *total = memory_for_shares(*total); });
  *free = std::min(*free, *total);
}

template <class... Fields>
void require_writable(Fields&... fields) {
  if ((is_writable(&fields, sizeof(void*)) && ...)) return;
  throw std::runtime_error("its ggml keeps its devices in read-only memory");
}

void take_over_cpu(Device* cpu) {
  auto& lookup = slots.get_proc_address.in(ggml::backend_dev_backend_reg(cpu));
  auto& allocate = slots.alloc_buffer.in(ggml::backend_cpu_buffer_type());
  require_writable(lookup, allocate);
  host().cpu = cpu;
  host().get_proc_address = std::exchange(lookup, get_proc_address);
  host().alloc_buffer = std::exchange(allocate, alloc_buffer);
  host().get_memory = std::exchange(slots.get_memory.in(cpu), get_memory);
  slots.init_backend.in(cpu) = init_backend;
  slots.supports_op.in(cpu) = answer<cpu_supports>;
  slots.supports_buft.in(cpu) = [](Device* self, ggml::BufferType* type) {
    return is_own(type) || originals_of(self).supports_buft(self, type);
  };
}

}  // namespace

void take_over_devices() {
  std::vector<Device*> devices(ggml::backend_dev_count());
  for (size_t index = 0; index < devices.size(); ++index)
    devices[index] = ggml::backend_dev_get(index);
  const std::lock_guard lock(host().mutex);
  for (Device* device : devices) {
    if (host().devices.contains(device)) continue;
    auto& supports_op = slots.supports_op.in(device);
    auto& offload_op = slots.offload_op.in(device);
    require_writable(supports_op);
    host().devices[device] = {slots.init_backend.in(device), supports_op,
                              slots.supports_buft.in(device), offload_op};
    if (ggml::backend_dev_type(device) != ggml::kCpuDevice) {
      supports_op = answer<other_device_supports>;
      if (offload_op != nullptr) offload_op = answer<offloads>;
    } else if (host().cpu == nullptr) {
      take_over_cpu(device);
    }
  }
}

Device* cpu_device() { return host().cpu; }

Backend* state_of(ggml::Backend* backend) {
  if (ggml::backend_get_device(backend) != cpu_device()) return nullptr;
  const std::lock_guard lock(host().mutex);
  const auto found = host().backends.find(backend);
  return found == host().backends.end() ? nullptr : found->second.state.get();
}

}  // namespace moemesh::llama
