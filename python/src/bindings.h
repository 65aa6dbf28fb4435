#pragma once

#include <nanobind/nanobind.h>

// The parts of the extension, one a file. Their stubs are in moemesh/_native/.
namespace moemesh::python {

namespace nb = nanobind;

void bind_errors(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_context(nb::module_& module);
void bind_trace(nb::module_& module);
void bind_pending(nb::module_& module);
void bind_dist(nb::module_& module);
void bind_spmd(nb::module_& module);
void bind_program(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_ops(nb::module_& module);

}  // namespace moemesh::python
