#include "functions.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace moemesh::llama::ggml {
namespace {

template <class Function>
void load_function(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) throw std::runtime_error(std::string("its ggml has no ") + name);
}

}  // namespace

void load_functions(void* library) {
#define MOEMESH_LOAD(Result, name, ...) load_function(library, "ggml_" #name, name);
  MOEMESH_GGML_FUNCTIONS(MOEMESH_LOAD)
#undef MOEMESH_LOAD
}

OwnedContext make_context(size_t tensors, size_t nodes) {
  OwnedContext context(
      init({tensors * tensor_overhead() + graph_overhead_custom(nodes, false), nullptr, true}));
  if (!context) throw std::bad_alloc();
  return context;
}

}  // namespace moemesh::llama::ggml
