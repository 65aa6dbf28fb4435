#pragma once

#include "bindings.h"
#include "moemesh/checkpoint.h"

namespace moemesh::python {

/// Opens a path or a Hub id. `function` is for error messages.
Checkpoint open_checkpoint(const char* function, nb::handle path);

/// A layer's number. One that does not fit an int is out of range like any other.
int layer_number(const char* function, nb::handle layer);

}  // namespace moemesh::python
