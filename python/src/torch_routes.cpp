#include "torch_routes.h"

#include <structmember.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>

#include "convert.h"
#include "moemesh/program.h"

namespace moemesh::python {
namespace {

/// What torch says of this thread. Made once torch is there, and kept to the end.
struct TorchState {
  nb::handle forward_ad = module("torch.autograd.forward_ad");
  nb::handle is_grad_enabled = function("is_grad_enabled");
  std::array<nb::handle, 3> tracers = {function("_is_tracing"),
                                       function("_len_torch_dispatch_stack"),
                                       function("_are_functorch_transforms_active")};

  static nb::handle module(const char* name) { return nb::module_::import_(name).release(); }
  static nb::handle function(const char* name) {
    return nb::getattr(nb::module_::import_("torch._C"), name).release();
  }
};

bool is_true(const nb::object& value) { return static_cast<bool>(nb::bool_(value)); }

bool requires_gradient(nb::handle value) {
  if (!is_array_list(value)) return is_torch_tensor(value) && is_true(value.attr("requires_grad"));
  for (const nb::handle item : value) {
    if (!is_array_list(item) && requires_gradient(item)) return true;
  }
  return false;
}

/// A function of the extension, behind the question whether torch follows the call.
struct Routed {
  PyObject_HEAD vectorcallfunc call;
  PyObject* native;
  PyObject* name;
  size_t first_array;  // The results are of this argument's kind.
};

Routed& routed_of(PyObject* self) { return *reinterpret_cast<Routed*>(self); }

bool takes_route(const Routed& self, PyObject* const* arguments, size_t positional, size_t count) {
  const auto is_torch = [](PyObject* value) {
    return PyObject_CheckBuffer(value) == 0 && kind_of(value) == ArrayKind::Torch;
  };
  const bool has_torch = self.first_array < positional
                             ? is_torch(arguments[self.first_array])
                             : std::ranges::any_of(std::span(arguments, count), is_torch);
  // A compiled block asks for itself, at each of its calls.
  return has_torch && !Program::is_recording() && torch_follows(arguments, count);
}

PyObject* call_routed(PyObject* callable, PyObject* const* arguments, size_t flagged_count,
                      PyObject* keywords) {
  const Routed& self = routed_of(callable);
  const auto positional = static_cast<size_t>(PyVectorcall_NARGS(flagged_count));
  const auto named = static_cast<size_t>(keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords));
  nb::object route;
  try {
    if (takes_route(self, arguments, positional, positional + named)) {
      route = nb::module_::import_("moemesh.torch._routes")
                  .attr("route_of")(nb::handle(self.name), nb::handle(self.native));
    }
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception&) {
    // An argument that cannot even be looked at, of which the function itself will tell.
  }
  return parking_at_exit([&] {
    return PyObject_Vectorcall(route.is_valid() ? route.ptr() : self.native, arguments,
                               flagged_count, keywords);
  });
}

/// Its name, docstring and signature are those of the function.
PyObject* routed_attribute(PyObject* self, PyObject* name) {
  PyObject* native = routed_of(self).native;
  const auto is = [&](const char* text) {
    return PyUnicode_CompareWithASCIIString(name, text) == 0;
  };
  if (is("__wrapped__")) return Py_NewRef(native);
  if (is("__class__") || is("__call__")) return PyObject_GenericGetAttr(self, name);
  return PyObject_GetAttr(native, name);
}

PyObject* routed_repr(PyObject* self) { return PyObject_Repr(routed_of(self).native); }

PyObject* bind_routed(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  const bool is_method = PyObject_HasAttrString(routed_of(self).native, "__get__") != 0;
  return is_method && instance != nullptr ? PyMethod_New(self, instance) : Py_NewRef(self);
}

nb::handle make_routed_type(bool for_methods) {
  static std::array<PyMemberDef, 2> members = {
      {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Routed, call), READONLY, nullptr}, {}}};
  std::array<PyType_Slot, 6> slots = {{{Py_tp_members, members.data()},
                                       {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                       {Py_tp_getattro, reinterpret_cast<void*>(routed_attribute)},
                                       {Py_tp_repr, reinterpret_cast<void*>(routed_repr)},
                                       {Py_tp_descr_get, reinterpret_cast<void*>(bind_routed)},
                                       {}}};
  PyType_Spec spec = {for_methods ? "moemesh.method" : "moemesh.function", sizeof(Routed), 0,
                      static_cast<unsigned>(Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                                            Py_TPFLAGS_DISALLOW_INSTANTIATION |
                                            (for_methods ? Py_TPFLAGS_METHOD_DESCRIPTOR : 0)),
                      slots.data()};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw nb::python_error();
  return type;
}

void add_route(nb::handle owner, const char* attribute, size_t first_array) {
  static const nb::handle function_type = make_routed_type(false);
  static const nb::handle method_type = make_routed_type(true);
  const nb::handle type = owner.is_type() ? method_type : function_type;
  nb::object native = owner.attr(attribute);
  nb::object name = native.attr("__qualname__");
  const nb::object routed =
      nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  if (!routed.is_valid()) throw nb::python_error();
  Routed& self = routed_of(routed.ptr());
  self.call = call_routed;
  self.native = native.release().ptr();
  self.name = name.release().ptr();
  self.first_array = first_array;
  owner.attr(attribute) = routed;
}

}  // namespace

bool torch_follows(PyObject* const* arguments, size_t count) {
  // Not a guarded static: its imports could let another thread in, which would wait with the GIL.
  static const TorchState* torch = nullptr;
  return parking_at_exit([&] {
    if (torch == nullptr) torch = new TorchState;
    const auto holds = [](nb::handle question) { return is_true(question()); };
    return (holds(torch->is_grad_enabled) &&
            std::ranges::any_of(std::span(arguments, count), requires_gradient)) ||
           std::ranges::any_of(torch->tracers, holds) ||
           nb::cast<int>(torch->forward_ad.attr("_current_level")) >= 0;
  });
}

void bind_with_torch_routes(nb::module_& module, void (*bind)(nb::module_&)) {
  const nb::object names = module.attr("__dict__");
  const nb::set earlier(names);
  bind(module);
  for (const nb::handle name : nb::list(names)) {
    if (!earlier.contains(name)) add_route(module, nb::str(name).c_str(), 0);
  }
}

void bind_torch_routes(nb::module_& module) {
  for (const char* name : {"dequantize", "split_expert_weights", "shard_tensor", "from_local"}) {
    add_route(module, name, 0);
  }
  for (const char* name : {"__call__", "route", "experts", "submit", "submit_experts"}) {
    add_route(module.attr("MoeLayer"), name, 1);
  }
  for (const std::string name : {"add", "sub", "mul", "truediv", "matmul"}) {
    add_route(module.attr("DistTensor"), ("__" + name + "__").c_str(), 0);
    add_route(module.attr("DistTensor"), ("__r" + name + "__").c_str(), 0);
  }
  module.def("_as_c_method",
             [](nb::handle function) { return nb::steal(PyInstanceMethod_New(function.ptr())); });
}

}  // namespace moemesh::python
