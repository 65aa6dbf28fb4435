#pragma once

#include <unistd.h>

#include <chrono>

#include "bindings.h"

// Long work that lets other Python threads run.
namespace moemesh::python {

/// nanobind's gil_scoped_release would abort when a daemon thread returns during Python's exit.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python before 3.14 ends such a thread by unwinding it. Later ones park it, as this does.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

/// Runs `work`, which must not touch Python objects, while other Python threads run.
template <class Work>
auto without_gil(const Work& work) {
  const ReleasedGil released;
  return work();
}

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
