// The library's exceptions as Python's.
#include <cstring>

#include "arguments.h"
#include "bindings.h"
#include "gil.h"
#include "moemesh/error.h"

namespace moemesh::python {
namespace {

// These live as long as the module, which is never unloaded.
PyObject* communication_error = nullptr;
PyObject* argument_type_error = nullptr;
PyObject* not_an_array_error = nullptr;

/// A message may quote a path or a name from a file, which need not be UTF-8.
void set_error(PyObject* type, const std::exception& error) {
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object text = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace"));
  if (text.is_valid()) PyErr_SetObject(type, text.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  // No C++ exception: Python is ending this daemon thread from inside code that a binding called.
  if (!thrown) park_thread();
  try {
    std::rethrow_exception(thrown);
  } catch (const WrongType& error) {
    set_error(argument_type_error, error);
  } catch (const NotAnArray& error) {
    set_error(not_an_array_error, error);
  } catch (const InvalidArgument& error) {
    set_error(PyExc_ValueError, error);
  } catch (const FileError& error) {
    set_error(PyExc_OSError, error);
  } catch (const CommunicationError& error) {
    set_error(communication_error, error);
  } catch (const OutOfMemory& error) {
    set_error(PyExc_MemoryError, error);
  } catch (const Error& error) {
    set_error(PyExc_RuntimeError, error);
  }
}

PyObject* add_exception(nb::module_& module, const std::string& name, const char* doc,
                        const nb::tuple& bases) {
  PyObject* type =
      PyErr_NewExceptionWithDoc(("moemesh." + name).c_str(), doc, bases.ptr(), nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr(name.c_str()) = nb::handle(type);
  return type;
}

}  // namespace

void bind_errors(nb::module_& module) {
  communication_error =
      add_exception(module, "CommunicationError", "Ranks disagreed, or one died or stalled.",
                    nb::make_tuple(nb::handle(PyExc_RuntimeError)));
  argument_type_error =
      add_exception(module, "ArgumentTypeError", "An argument is of the wrong Python type.",
                    nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_TypeError)));
  not_an_array_error =
      add_exception(module, "_NotAnArrayError", "A Tensor has no form as an array.",
                    nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_BufferError)));
  nb::register_exception_translator(translate);
}

}  // namespace moemesh::python
