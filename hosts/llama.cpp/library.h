// moemesh's C API in ggml's terms: errors, formats and arrays.
#pragma once

#include <moemesh/c_api.h>

#include <cstdio>
#include <exception>
#include <initializer_list>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

#include "ggml/functions.h"

namespace moemesh::llama {

using ggml::Tensor;

class OutOfMemory : public std::bad_alloc {
 public:
  // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it is a string whose copies cannot throw.
  explicit OutOfMemory(const char* message) : message_(message) {}
  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;
};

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

template <auto Free>
struct FreeWith {
  template <class Handle>
  void operator()(Handle* handle) const {
    Free(handle);
  }
};
using OwnedWeights = std::unique_ptr<moemesh_weights, FreeWith<moemesh_weights_free>>;
using OwnedContext = std::unique_ptr<moemesh_context, FreeWith<moemesh_context_free>>;

/// Of one thread, until it is given more. They come from `executor`.
OwnedContext create_context(moemesh_executor executor = nullptr, void* user = nullptr);

/// More than ggml will have types.
inline constexpr int kMostTypes = 128;

/// Nothing for a type that the library cannot multiply by.
std::optional<moemesh_dtype> format_of(int32_t type);

/// `dims` are the ggml dims to keep, outermost first.
moemesh_array array_of(const Tensor& tensor, std::initializer_list<int> dims);

/// A matrix or a stack of them, whole and row-major, in a format of the library.
bool can_be_weights(const Tensor& tensor);

/// Its matrix, or its stack of them.
moemesh_array matrices_of(const Tensor& tensor);

OwnedWeights spread_memory(const moemesh_array& memory, const moemesh_memory_options& options);

/// Views the tensor's data, or only has its shape and format if it has none.
OwnedWeights borrow(const Tensor& tensor);

}  // namespace moemesh::llama
