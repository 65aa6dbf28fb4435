// What ggml sees first: the entry point, the registry and the device.
#include "device.h"

#include <ggml-backend-impl.h>

#include <cstring>

#include "backend.h"
#include "buffers.h"
#include "claims.h"
#include "host_check.h"
#include "ranks.h"
#include "report.h"

namespace moemesh::llama {
namespace {

constexpr const char* kName = "moemesh";

ggml_backend_reg_t registry() {
  static ggml_backend_reg instance = [] {
    ggml_backend_reg made{};
    made.api_version = GGML_BACKEND_API_VERSION;
    made.iface.get_name = [](ggml_backend_reg_t) { return kName; };
    made.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
    made.iface.get_device = [](ggml_backend_reg_t, size_t) { return device(); };
    made.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) {
      const bool is_known = std::strcmp(name, "ggml_backend_set_n_threads") == 0;
      return is_known ? reinterpret_cast<void*>(set_threads) : nullptr;
    };
    return made;
  }();
  return &instance;
}

ggml_backend_device_i device_calls() {
  ggml_backend_device_i calls{};
  calls.get_name = calls.get_description = [](ggml_backend_dev_t) { return kName; };
  // Its memory is the CPU's, which llama.cpp must not count twice.
  calls.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; };
  calls.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  calls.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = properties->description = kName;
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
    properties->caps.mmap_support = true;
    // Without it, llama.cpp names all of a model's tensors before it copies the first.
    properties->caps.buffer_from_host_ptr = !has_ranks();
  };
  calls.init_backend = [](ggml_backend_dev_t, const char*) { return create_backend(); };
  // llama.cpp offers no weights to an accelerator whose buffer type is the CPU's.
  calls.get_buffer_type = [](ggml_backend_dev_t) {
    return is_beside_gpu() ? ggml_backend_cpu_buffer_type() : default_buffer_type();
  };
  calls.buffer_from_host_ptr = [](ggml_backend_dev_t, void* memory, size_t bytes, size_t) {
    return buffer_from_host_memory(memory, bytes);
  };
  calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) { return claims(*node); };
  calls.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return is_own(type) || ggml_backend_buft_is_host(type);
  };
  return calls;
}

}  // namespace

ggml_backend_dev_t device() {
  static ggml_backend_device instance{device_calls(), registry(), nullptr};
  return &instance;
}

}  // namespace moemesh::llama

extern "C" MOEMESH_API ggml_backend_reg_t ggml_backend_init() {
  using namespace moemesh::llama;
  const bool can_run = succeeds("llama.cpp runs without moemesh", [] {
    check_host();
    packing();
    start_trace();
  });
  return can_run ? registry() : nullptr;
}
