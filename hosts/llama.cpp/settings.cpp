#include "settings.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "library.h"

namespace moemesh::llama {
namespace {

moemesh_trace* trace = nullptr;

}  // namespace

Packing packing() {
  static const Packing chosen = [] {
    const char* value = std::getenv("MOEMESH_PACK");
    const std::string name = value == nullptr || *value == '\0' ? "auto" : value;
    if (name == "auto") return Packing::Auto;
    if (name == "off") return Packing::Off;
    if (name == "compact") return Packing::Compact;
    if (name == "fast") return Packing::Fast;
    throw std::runtime_error("MOEMESH_PACK must be auto, off, compact or fast; got '" + name + "'");
  }();
  return chosen;
}

const char* plan_name() {
  const char* name = std::getenv("MOEMESH_PLAN");
  return name == nullptr || *name == '\0' ? "auto" : name;
}

void start_trace() {
  static const char* const path = std::getenv("MOEMESH_LLAMA_TRACE");
  if (path == nullptr) return;
  check(moemesh_trace_start(&trace));
  std::atexit(
      [] { succeeds("cannot save the trace", [] { check(moemesh_trace_save(trace, path)); }); });
}

bool is_tracing() { return trace != nullptr; }

}  // namespace moemesh::llama
