#pragma once

#include <chrono>

#include "bindings.h"
#include "moemesh/checkpoint.h"

namespace moemesh::python {

/// Opens a path or a Hub id. `function` is for error messages.
Checkpoint open_checkpoint(const char* function, nb::handle path);

/// A layer's number. One that does not fit an int is out of range like any other.
int layer_number(const char* function, nb::handle layer);

/// Lets long work that has released the GIL hear Ctrl-C, and report its progress.
class Heartbeat {
 public:
  /// Does nothing most of the time: taking the GIL can mean waiting for another thread.
  template <class Report>
  void operator()(const Report& report, bool now = false) {
    const auto time = std::chrono::steady_clock::now();
    if (!now && time - last_ < std::chrono::milliseconds(50)) return;
    last_ = time;
    const nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    report();
  }
  void operator()() {
    (*this)([] {});
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace moemesh::python
