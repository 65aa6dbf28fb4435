// moemesh.Pending.
#include <algorithm>
#include <cmath>
#include <limits>

#include "arguments.h"
#include "convert.h"

namespace moemesh::python {
namespace {

struct PendingArray {
  Pending call;
  ArrayKind kind;
};

/// Waits in short turns, so that Ctrl-C is heard.
nb::object collect(const PendingArray& pending, nb::handle timeout) {
  constexpr double kTurnSeconds = 0.05;
  double left = Arguments("result")
                    .optional_real("timeout", timeout)
                    .value_or(std::numeric_limits<float>::infinity());
  const auto ends_this_turn = [&] {
    return pending.call.wait_for(std::chrono::duration<double>(std::min(left, kTurnSeconds)));
  };
  while (!pending.call.done() && !without_gil(ends_this_turn)) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    left -= kTurnSeconds;
    if (left <= 0 || std::isnan(left)) {
      PyErr_SetString(PyExc_TimeoutError, "result: the call is still running");
      throw nb::python_error();
    }
  }
  return from_tensor(pending.call.result(), pending.kind);
}

}  // namespace

nb::object from_pending(const Pending& pending, nb::handle like) {
  return nb::cast(PendingArray{pending, kind_of(like)});
}

void bind_pending(nb::module_& module) {
  nb::class_<PendingArray>(module, "Pending",
                           "A call that runs in the background. Dropping it waits for the call.")
      .def("done", [](const PendingArray& self) { return self.call.done(); })
      .def("result", collect, nb::arg("timeout") = nb::none(),
           "Waits for the call, and returns its result or raises its error.");
}

}  // namespace moemesh::python
