// Where the host keeps each function in its objects. That differs between versions, so it is found
// by calling ggml's public functions on objects full of stubs, and seeing which stub ran.
#pragma once

#include <array>
#include <optional>

#include "abi.h"

namespace moemesh::llama::ggml {

/// More than any of ggml's objects has.
inline constexpr int kMostWords = 48;

/// One field of an `Object`, by the number of its word.
template <class Object, class Field>
struct Slot {
  int word = -1;

  [[nodiscard]] Field& in(Object* object) const { return reinterpret_cast<Field*>(object)[word]; }
};

/// What taking over the CPU device needs.
struct DeviceSlots {
  Slot<Backend, int (*)(Backend*, Graph*)> graph_compute;
  Slot<Backend, void (*)(Backend*)> free_backend;
  Slot<Device, Backend* (*)(Device*, const char*)> init_backend;
  Slot<Device, bool (*)(Device*, const Tensor*)> supports_op;
  Slot<Device, bool (*)(Device*, BufferType*)> supports_buft;
  Slot<Device, bool (*)(Device*, const Tensor*)> offload_op;
  Slot<Device, void (*)(Device*, size_t*, size_t*)> get_memory;
  Slot<Registry, void* (*)(Registry*, const char*)> get_proc_address;
  Slot<BufferType, Buffer* (*)(BufferType*, size_t)> alloc_buffer;
  Slot<Buffer, void (*)(Buffer*)> free_buffer;
};

/// What a type of buffer of our own needs.
struct BufferSlots {
  Slot<BufferType, const char* (*)(BufferType*)> get_name;
  Slot<BufferType, size_t (*)(BufferType*)> get_alignment;
  Slot<BufferType, Device*> device;
  Slot<Buffer, BufferType*> type;  ///< The functions come before it.
  Slot<Buffer, void* (*)(Buffer*)> get_base;
  Slot<Buffer, int (*)(Buffer*, Tensor*)> init_tensor;
  Slot<Buffer, void (*)(Buffer*, Tensor*, const void*, size_t, size_t)> set_tensor;
  Slot<Buffer, void (*)(Buffer*, const Tensor*, void*, size_t, size_t)> get_tensor;
  Slot<Buffer, void (*)(Buffer*, Tensor*, uint8_t, size_t, size_t)> memset_tensor;
  Slot<Buffer, void (*)(Buffer*, uint8_t)> clear;
};

inline DeviceSlots slots;
/// None if the host's buffers work otherwise than we know.
inline std::optional<BufferSlots> buffer_slots;

/// Each throws if a function is not called as we expect.
DeviceSlots probe_device_slots();
BufferSlots probe_buffer_slots();

}  // namespace moemesh::llama::ggml
