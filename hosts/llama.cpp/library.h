// moemesh's C API in ggml's terms: errors, formats and arrays.
#pragma once

#include <ggml.h>
#include <moemesh/c_api.h>

#include <cstdio>
#include <exception>
#include <initializer_list>
#include <optional>

namespace moemesh::llama {

/// Throws the library's message unless `status` is MOEMESH_OK.
void check(moemesh_status status);

/// Runs `action` where ggml calls us, so that no exception reaches the host. False if it threw.
template <class Action>
bool succeeds(const char* what, Action action) noexcept {
  try {
    action();
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moemesh: %s: %s\n", what, error.what());
  } catch (...) {
    std::fprintf(stderr, "moemesh: %s\n", what);
  }
  return false;
}

/// Nothing for a type that the library cannot multiply by.
std::optional<moemesh_dtype> format_of(ggml_type type);

/// A view of a float32 or int32 tensor. `dims` are the ggml dims to keep, outermost first.
moemesh_array array_of(const ggml_tensor& tensor, std::initializer_list<int> dims);

}  // namespace moemesh::llama
