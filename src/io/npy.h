#pragma once

#include "io/input_file.h"
#include "moemesh/tensor.h"

namespace moemesh::io {

/// A row-major copy of a NumPy file's array.
Tensor read_npy(const InputFile& file);

}  // namespace moemesh::io
