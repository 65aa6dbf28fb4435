// The host's buffers of weights, which we watch, and the types of buffer that are our own.
#pragma once

#include "ggml/slots.h"
#include "library.h"
#include "os_memory.h"

namespace moemesh::llama {

/// A type whose memory ggml may not read directly. It needs ggml::buffer_slots.
class OwnType {
 public:
  using Allocate = ggml::Buffer* (*)(ggml::BufferType*, size_t);

  OwnType(const char* name, Allocate allocate);

  [[nodiscard]] ggml::BufferType* get() { return reinterpret_cast<ggml::BufferType*>(this); }

  [[nodiscard]] const char* name() const { return name_; }

  /// One of this type at that address, with the functions of the CPU's buffers.
  ggml::Buffer* make_buffer(void* base, size_t bytes);

 private:
  std::array<uintptr_t, ggml::kMostWords> words_{};
  const char* name_;
};

bool is_own(ggml::BufferType* type);

/// Of a tensor that is no view. llama.cpp marks the buffers that hold a model.
bool is_model_weight(const Tensor& tensor);

/// Whether it is in the host's memory, in its file's layout, or we hold it in another form.
bool is_reachable(const Tensor& tensor);

bool is_on_ranks(const Tensor& tensor);

/// A buffer's get_tensor, for weights that the store may hold in another form.
void read_through_store(ggml::Buffer* buffer, const Tensor* tensor, void* bytes, size_t offset,
                        size_t count);

/// Whether we would hear of every change to the buffer.
bool can_watch(ggml::Buffer* buffer);

/// From now on the store hears when the buffer is written or freed, and answers its reads.
void watch(ggml::Buffer* buffer);

Mapping mapping_of_buffer(ggml::Buffer* buffer);

/// From now on a buffer of the CPU's own type claims not to be the host's, so all accesses go
/// through its functions. False for any other. Either way the caches hear when it is freed.
bool hide(ggml::Buffer* buffer);

/// The same memory, as a buffer that claims not to be the host's. Whoever reads a tensor in it goes
/// through its functions.
ggml::Buffer* hidden_twin_of(ggml::Buffer* buffer);

}  // namespace moemesh::llama
