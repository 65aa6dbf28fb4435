// moemesh.Pending.
#include <algorithm>
#include <cmath>
#include <limits>

#include "arguments.h"
#include "convert.h"

namespace moemesh::python {
namespace {

constexpr double kTurnSeconds = 0.05;

struct PendingArray {
  PendingArray(Pending submitted, ArrayKind result_kind, nb::handle given_out)
      : call(std::move(submitted)), kind(result_kind), out(nb::borrow(given_out)) {}
  PendingArray(const PendingArray&) = delete;
  PendingArray& operator=(const PendingArray&) = delete;

  /// Waits as result() does. A destructor cannot raise, so a signal handler's exception cancels the
  /// call and is raised at Python's next step.
  ~PendingArray() {  // NOLINT(bugprone-exception-escape): all that is thrown is caught
    const nb::error_scope earlier_error;
    const auto ends_within = [this](double seconds) {
      return without_gil([&] { return call.wait_for(std::chrono::duration<double>(seconds)); });
    };
    try {
      while (!call.done() && !ends_within(kTurnSeconds)) {
        if (PyErr_CheckSignals() == 0) continue;
        auto raised = std::make_unique<nb::python_error>();
        call.cancel();
        ends_within(std::numeric_limits<double>::infinity());
        const auto raise = [](void* held) {
          std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(held))->restore();
          return -1;
        };
        if (Py_AddPendingCall(raise, raised.get()) == 0) static_cast<void>(raised.release());
      }
    } catch (const std::exception&) {
      // After a fork there is nothing to wait for.
    }
  }

  Pending call;
  ArrayKind kind;
  nb::object out;
};

/// Waits in short turns, so that Ctrl-C is heard.
nb::object collect(const PendingArray& pending, nb::handle timeout) {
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
  const Tensor result = pending.call.result();
  return pending.out.is_none() ? from_tensor(result, pending.kind) : pending.out;
}

}  // namespace

nb::object from_pending(const Pending& pending, nb::handle like, nb::handle out) {
  return nb::cast(new PendingArray(pending, kind_of(like), out), nb::rv_policy::take_ownership);
}

void bind_pending(nb::module_& module) {
  nb::class_<PendingArray>(module, "Pending",
                           "A call that runs in the background. Dropping it waits for the call.")
      .def("done", [](const PendingArray& self) { return self.call.done(); })
      .def("result", collect, nb::arg("timeout") = nb::none(),
           "Waits for the call, and returns its result or raises its error.");
}

}  // namespace moemesh::python
