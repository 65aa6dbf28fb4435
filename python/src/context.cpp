// moemesh.Context.
#include "moemesh/context.h"

#include <list>

#include "arguments.h"

namespace moemesh::python {
namespace {

/// This thread's with blocks, the latest first. Coroutines may leave them in any order.
thread_local std::list<ContextScope> entered;

void construct(Context* self, nb::handle threads, nb::handle exact_activations,
               nb::handle batch_invariant) {
  const Arguments read("Context");
  ContextOptions options{
      .exact_activations = read.optional_boolean("exact_activations", exact_activations),
      .batch_invariant = read.optional_boolean("batch_invariant", batch_invariant)};
  if (!threads.is_none()) options.threads = read.thread_count("threads", threads);
  new (self) Context(options);
}

void leave(const Context& self, const nb::args& /*exception*/) {
  const auto scope = std::ranges::find(
      entered, &self.state(), [](const ContextScope& each) { return &each.context().state(); });
  if (scope == entered.end()) throw Error("Context: this thread has not entered it");
  entered.erase(scope);
}

}  // namespace

void bind_context(nb::module_& module) {
  nb::class_<Context>(module, "Context",
                      "Settings, threads and a workspace for this thread's calls in a with block. "
                      "What is left out is inherited.")
      .def("__init__", construct, nb::arg("threads") = nb::none(),
           nb::arg("exact_activations") = nb::none(), nb::arg("batch_invariant") = nb::none())
      .def("__enter__",
           [](nb::pointer_and_handle<Context> self) {
             entered.emplace_front(*self.p);
             return nb::borrow(self.h);
           })
      .def("__exit__", leave);
}

}  // namespace moemesh::python
