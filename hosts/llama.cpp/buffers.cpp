#include "buffers.h"

#include <ggml-backend-impl.h>
#include <ggml-cpp.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <span>
#include <vector>

#include "device.h"
#include "os_memory.h"
#include "ranks.h"

namespace moemesh::llama {
namespace {

constexpr size_t kAlignment = 64;

std::atomic<bool> lacked_room{false};

/// A buffer's context.
struct Contents {
  void* base;
  std::list<Packed> packed = {};
  /// Of the files that were mapped when the buffer was made.
  int64_t model_bytes = 0;
};

Contents& contents_of(ggml_backend_buffer_t buffer) {
  return *static_cast<Contents*>(buffer->context);
}

/// Float32 tensors are norms, biases and routers, and thin ones would be mostly padding.
bool is_worth_packing(const ggml_tensor& tensor) {
  const bool is_thin = std::min(tensor.ne[0], tensor.ne[1]) < Weights::kRowsPerPanel / 2;
  return packing() != Packing::Off && can_be_weights(tensor) && tensor.type != GGML_TYPE_F32 &&
         !is_thin;
}

/// A mapped file can be paged out and its packed form cannot. So `auto` leaves a quarter of the
/// memory for the context, which comes later, and for the pages of what is not packed.
bool has_room_for(int64_t bytes) {
  if (packing() != Packing::Auto) return true;
  const int64_t packed = Packed::total_bytes();
  int64_t available = 0;
  check(moemesh_available_memory(&available));
  return packed + bytes <= (packed + available) / 4 * 3;
}

ggml_backend_buffer_type make_type(const char* name, bool is_host) {
  ggml_backend_buffer_type type{};
  type.device = device();
  type.context = const_cast<char*>(name);
  type.iface.get_name = [](ggml_backend_buffer_type_t self) {
    return static_cast<const char*>(self->context);
  };
  type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return kAlignment; };
  // For activations, and for a LoRA adapter, which takes the type of the weights that it adapts.
  type.iface.alloc_buffer = [](ggml_backend_buffer_type_t, size_t bytes) {
    return ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes);
  };
  if (is_host) type.iface.is_host = [](ggml_backend_buffer_type_t) { return true; };
  return type;
}

ggml_backend_buffer_type_t mapped_type() {
  static ggml_backend_buffer_type type = make_type("moemesh_mapped", /*is_host=*/true);
  return &type;
}

ggml_backend_buffer_type_t packed_type() {
  static ggml_backend_buffer_type type = make_type("moemesh_packed", /*is_host=*/false);
  return &type;
}

ggml_backend_buffer_t make_buffer(ggml_backend_buffer_type_t type, ggml_backend_buffer_i calls,
                                  std::unique_ptr<Contents> contents, size_t bytes) {
  calls.get_base = [](ggml_backend_buffer_t buffer) { return contents_of(buffer).base; };
  calls.free_buffer = [](ggml_backend_buffer_t buffer) { delete &contents_of(buffer); };
  return ggml_backend_buffer_init(type, calls, contents.release(), bytes);
}

ggml_status pack_mapped_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
  succeeds("a tensor stays in its file", [&] {
    if (!is_worth_packing(*tensor)) return;
    const int64_t layout =
        Packed::layout_for(*tensor, contents_of(buffer).model_bytes, Packed::total_bytes());
    if (!has_room_for(Packed::bytes_for(*tensor, layout))) {
      lacked_room = true;
      return;
    }
    tensor->extra = &contents_of(buffer).packed.emplace_back(*tensor, layout);
    release_pages(tensor->data, ggml_nbytes(tensor));
  });
  return GGML_STATUS_SUCCESS;
}

/// The memory is read-only, so there is nothing to write it with.
ggml_backend_buffer_t make_mapped_buffer(void* memory, size_t bytes) {
  ggml_backend_buffer_i calls{};
  calls.init_tensor = pack_mapped_tensor;
  calls.get_tensor = [](ggml_backend_buffer_t, const ggml_tensor* tensor, void* out, size_t offset,
                        size_t count) {
    std::memcpy(out, static_cast<const char*>(tensor->data) + offset, count);
  };
  return make_buffer(
      mapped_type(), calls,
      std::make_unique<Contents>(Contents{.base = memory, .model_bytes = mapped_file_bytes()}),
      bytes);
}

Packed& packed_under(const ggml_tensor& tensor) {
  return *static_cast<Packed*>((tensor.view_src != nullptr ? tensor.view_src : &tensor)->extra);
}

/// `packed` has the form of each of the tensors.
ggml_backend_buffer_t make_packed_buffer(std::span<ggml_tensor* const> tensors,
                                         std::list<Packed> packed) {
  // ggml wants an address for each tensor, although nothing is there. No process can map these.
  constexpr uintptr_t kNoAddress = uintptr_t{1} << 62;
  auto* const base = reinterpret_cast<char*>(kNoAddress);  // NOLINT(performance-no-int-to-ptr)
  auto contents = std::make_unique<Contents>(Contents{base, std::move(packed)});
  size_t bytes = 0;
  for (const ggml_tensor* tensor : tensors) bytes += ggml_nbytes(tensor);

  ggml_backend_buffer_i calls{};
  calls.set_tensor = [](ggml_backend_buffer_t, ggml_tensor* tensor, const void* data, size_t offset,
                        size_t count) {
    packed_under(*tensor).write(tensor->view_offs + offset, data, count);
  };
  calls.get_tensor = [](ggml_backend_buffer_t, const ggml_tensor* tensor, void* out, size_t offset,
                        size_t count) {
    packed_under(*tensor).read(tensor->view_offs + offset, out, count);
  };
  calls.clear = [](ggml_backend_buffer_t buffer, uint8_t value) {
    for (Packed& form : contents_of(buffer).packed) form.fill(value);
  };
  ggml_backend_buffer_t buffer = make_buffer(packed_type(), calls, std::move(contents), bytes);

  char* address = base;
  auto form = contents_of(buffer).packed.begin();
  for (ggml_tensor* tensor : tensors) {
    tensor->extra = &*form++;
    ggml_backend_tensor_alloc(buffer, tensor, address);
    address += ggml_nbytes(tensor);
  }
  return buffer;
}

/// Packing replaces the bytes that would be allocated anyway, so it always has room.
ggml_backend_buffer_t allocate_tensors(std::vector<ggml_tensor*> tensors) {
  std::list<Packed> forms;
  std::vector<ggml_tensor*> to_pack = spread_experts(tensors, forms);
  int64_t bytes = 0;
  for (const ggml_tensor* tensor : tensors) bytes += static_cast<int64_t>(ggml_nbytes(tensor));
  std::vector<ggml_tensor*> others;
  bool others_need_memory = false;
  for (ggml_tensor* tensor : tensors) {
    const auto views_it = [&](const ggml_tensor* other) { return other->view_src == tensor; };
    const bool needs_memory =
        tensor->data == nullptr && tensor->view_src == nullptr && !ggml_is_empty(tensor);
    if (needs_memory && is_worth_packing(*tensor) && std::ranges::none_of(tensors, views_it)) {
      forms.emplace_back(*to_pack.emplace_back(tensor), Packed::layout_for(*tensor, bytes, 0));
    } else {
      others.push_back(tensor);
      others_need_memory |= needs_memory;
    }
  }
  ggml_backend_buffer_ptr plain(ggml_backend_buft_alloc_buffer_n(
      ggml_backend_cpu_buffer_type(), others.data(), static_cast<int>(others.size())));
  if (to_pack.empty() || (others_need_memory && !plain)) return plain.release();
  ggml_backend_buffer_t packed = make_packed_buffer(to_pack, std::move(forms));
  if (!plain) return packed;
  ggml_backend_buffer_t both[] = {packed, plain.release()};
  return ggml_backend_multi_buffer_alloc_buffer(both, std::size(both));
}

}  // namespace

ggml_backend_buffer_type_t default_buffer_type() {
  static ggml_backend_buffer_type type = [] {
    ggml_backend_buffer_type made = make_type("moemesh", /*is_host=*/true);
    made.iface.alloc_buffer_n = [](ggml_backend_buffer_type_t, ggml_tensor** tensors, int count) {
      ggml_backend_buffer_t buffer = nullptr;
      succeeds("cannot allocate weights", [&] {
        buffer = allocate_tensors({tensors, tensors + count});
      });
      return buffer;
    };
    return made;
  }();
  return &type;
}

ggml_backend_buffer_t buffer_from_host_memory(void* memory, size_t bytes) {
  ggml_backend_buffer_t buffer = nullptr;
  succeeds("cannot take over mapped weights", [&] {
    buffer = is_mapped_file(memory, bytes) ? make_mapped_buffer(memory, bytes)
                                           : ggml_backend_cpu_buffer_from_ptr(memory, bytes);
  });
  return buffer;
}

bool is_own(ggml_backend_buffer_type_t type) { return type->device == device(); }

bool has_lacked_room() { return lacked_room; }

const Packed* packed_form(const ggml_tensor& tensor) {
  return tensor.buffer != nullptr && is_own(tensor.buffer->buft)
             ? static_cast<const Packed*>(tensor.extra)
             : nullptr;
}

}  // namespace moemesh::llama
