#pragma once

#include <initializer_list>

#include "convert.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::python {

/// moemesh.DistTensor. Its local() and full() are arrays of the kind that it was made from.
struct DistArray : DistTensor {
  DistArray(const Tensor& tensor, ArrayKind array_kind) : DistTensor(tensor), kind(array_kind) {}

  ArrayKind kind;
};

/// Arithmetic, indexing and transposes.
void bind_operators(nb::class_<DistArray, Tensor>& type);

ProcessMesh mesh_argument(const char* function, nb::handle mesh);

/// Gives the current exception, which came from reading the arguments of a call, to the other ranks
/// of the meshes among them. Those would else take this rank's next call for the one that failed.
void share_error(const char* function, std::initializer_list<nb::handle> arguments);

/// Returns read(), and shares its error.
template <class Read>
auto read_on_mesh(const char* function, std::initializer_list<nb::handle> arguments,
                  const Read& read) {
  try {
    return read();
  } catch (const std::exception&) {
    share_error(function, arguments);
    throw;
  }
}

/// Throws unless `value` is a list or a tuple. `expected` completes "must be a list of".
nb::list list_argument(const char* function, const char* name, const char* expected,
                       nb::handle value);

/// For each tensor dim -1, its mesh dim, or a list where several split it.
nb::list dims_mapping_list(const DimsMapping& mapping);

}  // namespace moemesh::python
