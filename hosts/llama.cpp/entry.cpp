// The library is preloaded, and exports only these four of ggml's functions. Each passes its call
// on. It does nothing in a process that never calls them.
#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <mutex>

#include "devices.h"
#include "fit.h"
#include "ggml/layout_check.h"
#include "ggml/slots.h"
#include "ranks.h"
#include "scheduler.h"
#include "settings.h"

namespace moemesh::llama {
namespace {

// A later ggml may give these functions more arguments, so all the registers are passed on.
using Word = uintptr_t;
using Function = Word (*)(Word, Word, Word, Word, Word, Word);

constexpr const char* kWithout = "llama.cpp runs without moemesh";

enum class Stage { Waiting, Running, Failed };
std::atomic<Stage> stage{Stage::Waiting};

/// The function that the library's own calls would reach without us, or null.
void* find_through(const void* address_in_library, const char* name) {
  Dl_info library{};
  if (dladdr(address_in_library, &library) == 0) return nullptr;
  void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* function = dlsym(handle, name);
  dlclose(handle);
  return function;
}

/// RTLD_NEXT misses a ggml that was opened locally, and a process may have several of those.
Function find_real(const char* name, const void* caller) {
  void* function = dlsym(RTLD_NEXT, name);
  if (function == nullptr) function = find_through(caller, name);
  Dl_info self{};
  link_map* library = nullptr;
  if (function == nullptr)
    dladdr1(&stage, &self, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP);
  while (function == nullptr && library != nullptr && (library = library->l_next) != nullptr) {
    function = find_through(library->l_ld, name);
  }
  return reinterpret_cast<Function>(function);
}

/// A wrong MOEMESH_ISA shows only in a call.
void check_kernels() {
  std::array<float, 2> values{};
  const moemesh_array x = {values.data(), MOEMESH_FLOAT32, 2, {1, 1}, {}};
  const moemesh_array y = {&values[1], MOEMESH_FLOAT32, 2, {1, 1}, {}};
  moemesh_weights* weights = nullptr;
  check(moemesh_weights_borrow(&x, nullptr, &weights));
  check(moemesh_matmul(create_context().get(), &x, OwnedWeights(weights).get(), nullptr, &y));
}

void start(Function count_devices) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(count_devices), &library);
  // It is never closed, since our functions are about to be in its tables.
  void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) throw std::runtime_error("its ggml is no shared library");
  ggml::load_functions(handle);
  ggml::check_tensor_layout();
  ggml::slots = ggml::probe_device_slots();
  packing();
  check_kernels();
  succeeds("only weights in a mapped file can be packed, and none spread",
           [] { ggml::buffer_slots = ggml::probe_buffer_slots(); });
  start_trace();
}

/// Every load of a model counts the devices, after llama.cpp has loaded its back ends.
void on_count(Function real) {
  static std::mutex mutex;
  thread_local bool is_inside = false;
  if (stage == Stage::Failed || is_inside) return;
  const std::lock_guard lock(mutex);
  is_inside = true;
  const bool is_running = succeeds(kWithout, [&] {
    if (stage == Stage::Waiting) start(real);
    if (reinterpret_cast<void*>(real) == reinterpret_cast<void*>(ggml::backend_dev_count))
      take_over_devices();
  });
  stage = is_running || cpu_device() != nullptr ? Stage::Running : Stage::Failed;
  is_inside = false;
}

template <class Known>
bool is_taken_over(Function real, Known known) {
  return stage == Stage::Running && reinterpret_cast<void*>(real) == reinterpret_cast<void*>(known);
}

template <class Pointer>
Pointer* pointer_in(Word word) {
  return reinterpret_cast<Pointer*>(word);  // NOLINT(performance-no-int-to-ptr)
}

[[maybe_unused]] const int kExitHandler = [] {
  // A router may start a model before it has ever called ggml.
  if (dlsym(RTLD_DEFAULT, "llama_backend_init") != nullptr) offer_ranks_to_children();
  return std::atexit(dismiss_ranks);
}();

}  // namespace

extern "C" {

MOEMESH_API Word ggml_backend_dev_count(Word a, Word b, Word c, Word d, Word e, Word f) {
  const Function real = find_real(__func__, __builtin_return_address(0));
  if (real == nullptr) return 0;
  const Word count = real(a, b, c, d, e, f);
  if (count > 0) on_count(real);
  return count;
}

MOEMESH_API Word ggml_backend_sched_alloc_graph(Word a, Word b, Word c, Word d, Word e, Word f) {
  static std::atomic<bool> is_explained{false};
  const Function real = find_real(__func__, __builtin_return_address(0));
  if (stage == Stage::Waiting && !is_explained.exchange(true)) {
    std::fprintf(stderr, "moemesh: %s: it never lists ggml's devices\n", kWithout);
  }
  if (!is_taken_over(real, ggml::backend_sched_alloc_graph)) return real(a, b, c, d, e, f);
  return watch_placement(pointer_in<ggml::Scheduler>(a), pointer_in<ggml::Graph>(b),
                         [&] { return static_cast<uint8_t>(real(a, b, c, d, e, f)) != 0; })
             ? 1
             : 0;
}

MOEMESH_API Word ggml_backend_alloc_ctx_tensors_from_buft_size(Word a, Word b, Word c, Word d,
                                                               Word e, Word f) {
  Word bytes = find_real(__func__, __builtin_return_address(0))(a, b, c, d, e, f);
  if (stage != Stage::Running) return bytes;
  succeeds("cannot count the ranks' memory", [&] {
    bytes = share_of_buffer(pointer_in<ggml::Context>(a), pointer_in<ggml::BufferType>(b), bytes);
  });
  return bytes;
}

MOEMESH_API Word ggml_backend_sched_set_eval_callback(Word a, Word b, Word c, Word d, Word e,
                                                      Word f) {
  const Function real = find_real(__func__, __builtin_return_address(0));
  if (is_taken_over(real, ggml::backend_sched_set_eval_callback)) {
    note_callback(pointer_in<ggml::Scheduler>(a), b != 0);
  }
  return real(a, b, c, d, e, f);
}

}  // extern "C"
}  // namespace moemesh::llama
