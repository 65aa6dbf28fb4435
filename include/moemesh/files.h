#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "moemesh/export.h"
#include "moemesh/tensor.h"

namespace moemesh {

/// Reads a NumPy file of floats or integers, in either order and byte order, into a row-major
/// tensor of the file's dtype.
MOEMESH_API Tensor load_npy(const std::string& path);

/// Writes a NumPy file, whole or not at all. NumPy has no bfloat16, so that is saved as float32.
MOEMESH_API void save_npy(const std::string& path, const Tensor& tensor);

/// Writes the pieces one after another. On any failure, `path` is left as it was.
MOEMESH_API void write_file(const std::string& path,
                            std::initializer_list<std::string_view> pieces);

/// Throws what write_file() would for this path, and changes nothing. Call it before long work.
MOEMESH_API void require_writable(const std::string& path);

}  // namespace moemesh
