#pragma once

#include "convert.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::python {

/// moemesh.DistTensor. Its local() and full() are arrays of the kind that it was made from.
struct DistArray : DistTensor {
  DistArray(const Tensor& tensor, ArrayKind array_kind) : DistTensor(tensor), kind(array_kind) {}

  ArrayKind kind;
};

ProcessMesh mesh_argument(const char* function, nb::handle mesh);

/// Throws unless `value` is a list or a tuple. `expected` completes "must be a list of".
nb::list list_argument(const char* function, const char* name, const char* expected,
                       nb::handle value);

/// For each tensor dim -1, its mesh dim, or a list where several split it.
nb::list dims_mapping_list(const DimsMapping& mapping);

}  // namespace moemesh::python
