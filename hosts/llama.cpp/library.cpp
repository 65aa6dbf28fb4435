#include "library.h"

#include <array>
#include <stdexcept>

namespace moemesh::llama {

void check(moemesh_status status) {
  if (status == MOEMESH_OUT_OF_MEMORY) throw OutOfMemory(moemesh_last_error());
  if (status != MOEMESH_OK) throw std::runtime_error(moemesh_last_error());
}

OwnedContext create_context(moemesh_executor executor, void* user) {
  moemesh_context_options options = moemesh_context_options_default();
  options.threads = 1;
  options.executor = executor;
  options.user = user;
  moemesh_context* context = nullptr;
  check(moemesh_context_create(&options, &context));
  return OwnedContext(context);
}

std::optional<moemesh_dtype> format_of(int32_t type) {
  // The scheduler asks for every node, and the library's refusal costs an exception.
  static const auto formats = [] {
    std::array<std::optional<moemesh_dtype>, kMostTypes> known;
    for (int number = 0; number < kMostTypes; ++number) {
      moemesh_array outline{nullptr, 0, 2, {256, 256}, {}};
      moemesh_weights* weights = nullptr;
      if (moemesh_dtype_from_gguf(number, &outline.dtype) == MOEMESH_OK &&
          moemesh_weights_borrow(&outline, nullptr, &weights) == MOEMESH_OK) {
        known.at(number) = outline.dtype;
      }
      moemesh_weights_free(weights);
    }
    return known;
  }();
  return type >= 0 && type < kMostTypes ? formats.at(type) : std::nullopt;
}

moemesh_array array_of(const Tensor& tensor, std::initializer_list<int> dims) {
  moemesh_array array{};
  array.data = tensor.data;
  check(moemesh_dtype_from_gguf(tensor.type, &array.dtype));
  for (const int dim : dims) {
    array.shape[array.ndim] = tensor.ne.at(dim);
    array.strides[array.ndim++] = static_cast<int64_t>(tensor.nb.at(dim));
  }
  return array;
}

bool can_be_weights(const Tensor& tensor) {
  return tensor.op == 0 && tensor.view_src == nullptr && tensor.ne[3] == 1 && tensor.count() > 0 &&
         format_of(tensor.type) && ggml::is_contiguous(&tensor);
}

moemesh_array matrices_of(const Tensor& tensor) {
  moemesh_array array{};
  array.data = tensor.data;
  array.dtype = format_of(tensor.type).value();
  for (int dim = tensor.ne[2] > 1 ? 2 : 1; dim >= 0; --dim) {
    array.shape[array.ndim++] = tensor.ne.at(dim);
  }
  return array;
}

OwnedWeights spread_memory(const moemesh_array& memory, const moemesh_memory_options& options) {
  moemesh_weights* spread = nullptr;
  check(moemesh_memory_spread(&memory, &options, &spread));
  return OwnedWeights(spread);
}

OwnedWeights borrow(const Tensor& tensor) {
  const moemesh_array array = matrices_of(tensor);
  moemesh_weights* weights = nullptr;
  check(moemesh_weights_borrow(&array, nullptr, &weights));
  return OwnedWeights(weights);
}

}  // namespace moemesh::llama
