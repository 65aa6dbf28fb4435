#pragma once

#include "convert.h"

namespace moemesh::python {

/// What a compiled block gets for an array. Results take its kind, as they would take the array's.
struct Placeholder : Tensor {
  Placeholder(const Tensor& tensor, ArrayKind array_kind) : Tensor(tensor), kind(array_kind) {}

  ArrayKind kind;
};

/// Arithmetic, indexing and transposes, as NumPy has them.
void bind_operators(nb::class_<Placeholder, Tensor>& type);

/// Tells the block that this thread may be recording of a torch tensor that an op reads.
void note_torch_constant(nb::handle array);

}  // namespace moemesh::python
