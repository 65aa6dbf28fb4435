#pragma once

#include <cxxabi.h>
#include <unistd.h>

#include <chrono>

#include "bindings.h"
#include "moemesh/context.h"

// Long work that lets other Python threads run.
namespace moemesh::python {

/// Whether this is the thread that runs Python's signal handlers. Needs no GIL.
bool is_main_thread();
void note_main_thread();

[[noreturn]] inline void park_thread() {
  for (;;) pause();
}

/// Runs `step`, which takes the GIL. During its exit, Python before 3.14 ends a daemon thread that
/// does so by unwinding it, which C++ turns into an abort. Later ones park it, as this does.
template <class Step>
auto parking_at_exit(const Step& step) {
  try {
    return step();
  } catch (const abi::__forced_unwind&) {
    park_thread();
  }
}

/// Lets a thread touch Python, whether or not it has the GIL already.
template <class Work>
auto with_gil(const Work& work) {
  struct Held {
    PyGILState_STATE state = parking_at_exit(PyGILState_Ensure);
    ~Held() { PyGILState_Release(state); }
  };
  // During the exit, only the main thread still has a state to take the GIL with.
  if (Py_IsInitialized() == 0 && !is_main_thread()) park_thread();
  const Held held;
  return parking_at_exit(work);
}

/// Lets something be done every 50 ms: taking the GIL can mean waiting for another thread.
class Pace {
 public:
  bool is_due() {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_ < std::chrono::milliseconds(50)) return false;
    last_ = now;
    return true;
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

/// Runs `work`, which must not touch Python objects, while other Python threads run. On the main
/// thread signal handlers run too, and one that raises stops the work.
template <class Work>
auto without_gil(const Work& work) {
  struct Released {
    PyThreadState* state = PyEval_SaveThread();
    ~Released() {
      parking_at_exit([this] { PyEval_RestoreThread(state); });
    }
  };
  Pace pace;
  const auto run_signal_handlers = [&pace] {
    if (!pace.is_due() || !is_main_thread()) return;
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
  };
  const InterruptScope interrupts(run_signal_handlers);
  const Released released;
  return work();
}

}  // namespace moemesh::python
