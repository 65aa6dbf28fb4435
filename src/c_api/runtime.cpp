// Contexts, defaults, traces and the names of formats.
#include "moemesh/runtime.h"

#include <algorithm>

#include "c_api/boundary.h"
#include "core/context.h"
#include "core/formats.h"
#include "moemesh/trace.h"

struct moemesh_trace {
  moemesh::Trace trace{moemesh::Trace::Threads::All};
};

namespace c_api = moemesh::c_api;

moemesh_status moemesh_context_create(const moemesh_context_options* options,
                                      moemesh_context** context) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_context_create");
    moemesh_context*& made = read.result("context", context);
    const auto given = read.options(options, moemesh_context_options_default());
    const auto unless_default = [&](const char* name, int64_t value) {
      return read.within(name, value, -1, 1) < 0 ? std::nullopt : std::optional(value == 1);
    };
    moemesh::ContextOptions converted{
        .exact_activations = unless_default("exact_activations", given.exact_activations),
        .batch_invariant = unless_default("batch_invariant", given.batch_invariant)};
    if (read.within("threads", given.threads, -1, moemesh::kMostThreads) >= 0) {
      converted.threads = static_cast<int>(given.threads);
    }
    if (given.executor != nullptr) converted.executor = std::bind_front(given.executor, given.user);
    made = new moemesh_context{moemesh::Context(converted), given.should_stop, given.user};
  });
}

moemesh_status moemesh_context_set_threads(moemesh_context* context, int32_t count) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_context_set_threads");
    read.required("context", context).context.set_threads(count);
  });
}

void moemesh_context_free(moemesh_context* context) { delete context; }

moemesh_status moemesh_set_num_threads(int32_t count) {
  return c_api::run([&] { moemesh::set_num_threads(count); });
}

moemesh_status moemesh_get_num_threads(int32_t* count) {
  return c_api::run([&] {
    c_api::Arguments("moemesh_get_num_threads").required("count", count) = moemesh::num_threads();
  });
}

moemesh_status moemesh_available_memory(int64_t* bytes) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_available_memory");
    read.required("bytes", bytes) = moemesh::available_memory();
  });
}

moemesh_status moemesh_trace_start(moemesh_trace** trace) {
  return c_api::run([&] {
    moemesh_trace*& made = c_api::Arguments("moemesh_trace_start").result("trace", trace);
    made = new moemesh_trace();
  });
}

moemesh_status moemesh_trace_save(const moemesh_trace* trace, const char* path) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_trace_save");
    read.required("trace", trace).trace.save(&read.required("path", path));
  });
}

void moemesh_trace_free(moemesh_trace* trace) { delete trace; }

moemesh_status moemesh_dtype_from_name(const char* name, moemesh_dtype* dtype) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_dtype_from_name");
    read.required("dtype", dtype) =
        static_cast<moemesh_dtype>(moemesh::parse_dtype(&read.required("name", name)));
  });
}

moemesh_status moemesh_dtype_from_gguf(int32_t type, moemesh_dtype* dtype) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_dtype_from_gguf");
    const auto* format = std::ranges::find(moemesh::kFormats, type, &moemesh::Format::gguf_id);
    if (type < 0 || format == moemesh::kFormats.end()) {
      moemesh::fail("moemesh_dtype_from_gguf: moemesh has no format for GGUF's type {}", type);
    }
    read.required("dtype", dtype) = static_cast<moemesh_dtype>(format->dtype);
  });
}

const char* moemesh_version() { return moemesh::version(); }
