// moemesh.trace.
#include "moemesh/trace.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "bindings.h"
#include "moemesh/error.h"

namespace moemesh::python {
namespace {

/// Records from __enter__ to __exit__, and can be read at any time.
struct TraceContext {
  std::unique_ptr<Trace> trace;
};

nb::dict as_dict(const ReshardEvent& reshard) {
  nb::dict entry;
  entry["argument"] = reshard.argument;
  entry["from"] = reshard.from;
  entry["to"] = reshard.to;
  entry["bytes_sent"] = reshard.bytes_sent;
  return entry;
}

nb::dict as_dict(const CollectiveEvent& collective) {
  nb::dict entry;
  entry["name"] = collective.name;
  entry["bytes_sent"] = collective.bytes_sent;
  return entry;
}

nb::dict as_dict(const TraceEvent& event);

template <class Event>
nb::list as_dicts(const std::vector<Event>& events) {
  nb::list entries;
  for (const Event& event : events) entries.append(as_dict(event));
  return entries;
}

nb::dict as_dict(const TraceEvent& event) {
  nb::dict entry;
  entry["op"] = event.op;
  entry["backend"] = backend_name(event.backend);
  entry["fallback"] = event.fallback;
  entry["fallback_reason"] = event.fallback_reason;
  entry["replicated"] = event.replicated;
  entry["reshards"] = as_dicts(event.reshards);
  entry["collectives"] = as_dicts(event.collectives);
  entry["start"] = event.start;
  entry["seconds"] = event.seconds;
  entry["expert_tokens"] = event.expert_tokens;
  entry["host_copy_bytes"] = event.host_copy_bytes;
  return entry;
}

void save_trace(const TraceContext& self, nb::handle path) {
  if (!self.trace) throw InvalidArgument("Trace.save: the trace has not been entered");
  self.trace->save(encode_name("Trace.save", "path", path));
}

}  // namespace

void bind_trace(nb::module_& module) {
  nb::class_<TraceContext>(module, "Trace", "The calls that one thread made inside a with block.")
      .def("__enter__",
           [](nb::pointer_and_handle<TraceContext> self) {
             self.p->trace = std::make_unique<Trace>();
             return nb::borrow(self.h);
           })
      .def("__exit__",
           [](TraceContext& self, const nb::args& /*exception*/) {
             if (self.trace) self.trace->stop();
           })
      .def("save", save_trace, nb::arg("path"), "Writes the events as JSON that Perfetto opens.")
      .def_prop_ro("events",
                   [](const TraceContext& self) {
                     return self.trace ? as_dicts(self.trace->events()) : nb::list();
                   })
      .def_prop_ro("bytes_sent", [](const TraceContext& self) {
        return self.trace ? self.trace->bytes_sent() : 0;
      });
  module.def(
      "trace", [] { return TraceContext(); },
      "A context manager that records this thread's calls: op, time, backend and reshards.");
}

}  // namespace moemesh::python
