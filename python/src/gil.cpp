#include "gil.h"

#include <pthread.h>

#include <atomic>

namespace moemesh::python {
namespace {

std::atomic<unsigned long> main_thread{0};

}  // namespace

bool is_main_thread() { return PyThread_get_thread_ident() == main_thread; }

void note_main_thread() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
}

}  // namespace moemesh::python
