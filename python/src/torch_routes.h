#pragma once

#include "bindings.h"

// The library reads memory behind torch's back. So a call whose torch tensors autograd or a tracer
// is following goes to moemesh.torch instead, which makes it known to them.
namespace moemesh::python {

/// Whether torch must see a call with these arguments, which may be lists.
bool torch_follows(PyObject* const* arguments, size_t count);

/// Runs bind(module), and gives each function that it adds such a route.
void bind_with_torch_routes(nb::module_& module, void (*bind)(nb::module_&));

/// Does so for the other functions and methods that turn torch tensors into torch tensors.
void bind_torch_routes(nb::module_& module);

}  // namespace moemesh::python
