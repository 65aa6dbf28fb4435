#include "c_api/boundary.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>

#include "core/formats.h"

namespace moemesh::c_api {
namespace {

static_assert(MOEMESH_INT32 == static_cast<int>(DType::Int32) &&
              MOEMESH_INT8 == static_cast<int>(DType::Int8) &&
              MOEMESH_INT64 == static_cast<int>(DType::Int64) &&
              MOEMESH_UINT8 == static_cast<int>(DType::UInt8));

// Of fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 4096> last_error_text;

moemesh_status remember_error(moemesh_status status, const char* message) {
  std::snprintf(last_error_text.data(), last_error_text.size(), "%s", message);
  return status;
}

}  // namespace

moemesh_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const InvalidArgument& error) {
    return remember_error(MOEMESH_INVALID_ARGUMENT, error.what());
  } catch (const FileError& error) {
    return remember_error(MOEMESH_FILE_ERROR, error.what());
  } catch (const Interrupted& error) {
    return remember_error(MOEMESH_INTERRUPTED, error.what());
  } catch (const OutOfMemory& error) {
    return remember_error(MOEMESH_OUT_OF_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return remember_error(MOEMESH_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return remember_error(MOEMESH_OTHER_ERROR, error.what());
  } catch (...) {
    return remember_error(MOEMESH_OTHER_ERROR, "a callback threw an exception");
  }
}

void Arguments::check_options_size(size_t given, size_t known) const {
  if (given == known) return;
  fail(
      "{}: options->size is {}, and moemesh {} expects {}; start from the struct's _default(), and "
      "compile with this release's header",
      function_, given, moemesh_version(), known);
}

DType Arguments::dtype(const char* name, moemesh_dtype number) const {
  if (number >= 0 && number < std::ssize(kFormats)) return static_cast<DType>(number);
  fail("{}: {} has the unknown dtype {}", function_, name, number);
}

Tensor Arguments::outline(const char* name, const moemesh_array* array) const {
  const moemesh_array& given = required(name, array);
  if (given.ndim < 0 || given.ndim > MOEMESH_MOST_DIMS) {
    fail("{}: {} must have 0 to {} dims; got {}", function_, name, +MOEMESH_MOST_DIMS, given.ndim);
  }
  const DType type = dtype(name, given.dtype);
  const bool row_major = std::count(given.strides, given.strides + given.ndim, 0) == given.ndim;
  try {
    return Tensor::view(given.data, {given.shape, given.shape + given.ndim}, type,
                        {given.strides, given.strides + (row_major ? 0 : given.ndim)});
  } catch (const InvalidArgument& error) {
    fail("{}: {}: {}", function_, name, error.what());
  }
}

Tensor Arguments::tensor(const char* name, const moemesh_array* array) const {
  Tensor view = outline(name, array);
  if (array->data == nullptr && view.numel() > 0) fail("{}: {} has no data", function_, name);
  return view;
}

const Tensor& Arguments::outline(const char* name, const moemesh_weights* weights) const {
  if (required(name, weights).spread && !takes_spread_) {
    fail("{}: {} must not be spread", function_, name);
  }
  return weights->tensor;
}

const Tensor& Arguments::tensor(const char* name, const moemesh_weights* weights) const {
  if (!required(name, weights).has_data) fail("{}: {} has no data", function_, name);
  return outline(name, weights);
}

}  // namespace moemesh::c_api

const char* moemesh_last_error() { return moemesh::c_api::last_error_text.data(); }
