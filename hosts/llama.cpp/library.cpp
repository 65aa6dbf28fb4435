#include "library.h"

#include <array>
#include <stdexcept>

namespace moemesh::llama {

void check(moemesh_status status) {
  if (status != MOEMESH_OK) throw std::runtime_error(moemesh_last_error());
}

std::optional<moemesh_dtype> format_of(ggml_type type) {
  // The scheduler asks for every node, and the library's refusal costs an exception.
  static const auto formats = [] {
    std::array<std::optional<moemesh_dtype>, GGML_TYPE_COUNT> known;
    for (int number = 0; number < GGML_TYPE_COUNT; ++number) {
      const bool holds_weights = ggml_is_quantized(static_cast<ggml_type>(number)) ||
                                 ggml_get_type_traits(static_cast<ggml_type>(number))->to_float;
      moemesh_dtype format = 0;
      if ((holds_weights || number == GGML_TYPE_F32) &&
          moemesh_dtype_from_gguf(number, &format) == MOEMESH_OK) {
        known[number] = format;
      }
    }
    return known;
  }();
  return formats[type];
}

moemesh_array array_of(const ggml_tensor& tensor, std::initializer_list<int> dims) {
  moemesh_array array{};
  array.data = tensor.data;
  array.dtype = MOEMESH_FLOAT32;
  if (tensor.type == GGML_TYPE_I32) array.dtype = MOEMESH_INT32;
  for (const int dim : dims) {
    array.shape[array.ndim] = tensor.ne[dim];
    array.strides[array.ndim++] = static_cast<int64_t>(tensor.nb[dim]);
  }
  return array;
}

}  // namespace moemesh::llama
