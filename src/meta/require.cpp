#include "meta/require.h"

#include <fmt/ranges.h>

#include <algorithm>

#include <cmath>

#include "core/check.h"
#include "core/formats.h"

namespace moemesh::meta {

void require_float(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined() || !is_float(tensor.dtype()) || tensor.layout() != Layout::Strided) {
    fail("{} must be float32, float16 or bfloat16; got {}", name, describe(tensor));
  }
}

void require_plain(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined() || !is_plain(tensor.dtype()) || tensor.layout() != Layout::Strided) {
    fail("{} must hold floats or integers, neither packed nor quantised; got {}", name,
         describe(tensor));
  }
}

void require_indices(std::string_view name, const Tensor& tensor) {
  if (tensor.dtype() == DType::Int32 || tensor.dtype() == DType::Int64) return;
  fail("{} must be int32 or int64; got {}", name, describe(tensor));
}

void require_finite(std::string_view name, float value) {
  if (!std::isfinite(value)) fail("{} must be finite; got {}", name, value);
}

void require_weight(std::string_view name, const Tensor& tensor) {
  if (!tensor.defined() || !is_weight_format(tensor.dtype())) {
    fail("{} must be float32, float16, bfloat16 or quantised; got {}", name, describe(tensor));
  }
  if (format_of(tensor.dtype()).kind != FormatKind::ScalesApart || tensor.is_distributed()) return;
  if (!tensor.storage().scale_dtype && (tensor.is_list() || tensor.bytes() != nullptr)) {
    fail("{} is {} and needs its scales; give them to from_blocks", name, describe(tensor));
  }
}

void require_shape(std::string_view name, const Tensor& tensor, std::string_view dims,
                   std::initializer_list<int64_t> sizes) {
  const auto fits = [](int64_t wanted, int64_t size) {
    return wanted == kAnySize || wanted == size;
  };
  if (std::equal(sizes.begin(), sizes.end(), tensor.shape().begin(), tensor.shape().end(), fits)) {
    return;
  }
  std::vector<std::string> known;
  for (const int64_t size : sizes) known.push_back(size == kAnySize ? "any" : std::to_string(size));
  const bool any_known = std::max(sizes) != kAnySize;
  fail("{} must have shape {}{}; got {}", name, dims,
       any_known ? fmt::format(" = [{}]", fmt::join(known, ", ")) : "", describe(tensor));
}

void require_optional(std::string_view name, const Tensor& tensor, std::string_view dims,
                      std::initializer_list<int64_t> sizes) {
  if (!tensor.defined()) return;
  require_float(name, tensor);
  require_shape(name, tensor, dims, sizes);
}

void require_out_grad(const Tensor& out_grad, const Spec& result) {
  require_float("out_grad", out_grad);
  if (out_grad.shape() == result.shape) return;
  fail("out_grad must have the result's shape {}; got {}", shape_text(result.shape),
       describe(out_grad));
}

Spec gradient_of(const Tensor& input, bool frozen) {
  return {input.shape(), input.dtype(), input.defined() && is_float(input.dtype()) && !frozen};
}

int checked_axis(std::string_view name, int64_t axis, const Tensor& tensor) {
  const int ndim = tensor.ndim();
  if (ndim == 0) fail("{} is {}, but the input has no dims", name, axis);
  if (axis < -ndim || axis >= ndim) {
    fail("{} must be from {} to {} for {}; got {}", name, -ndim, ndim - 1, describe(tensor), axis);
  }
  return static_cast<int>(axis < 0 ? axis + ndim : axis);
}

Dims broadcast_shapes(std::string_view what, const Dims& first, const Dims& second) {
  const bool first_is_longer = first.size() >= second.size();
  Dims result = first_is_longer ? first : second;
  const Dims& shorter = first_is_longer ? second : first;
  auto* size = result.end() - std::ssize(shorter);
  for (const int64_t other : shorter) {
    if (*size != other && *size != 1 && other != 1) {
      fail("{} must broadcast together; got {} and {}", what, shape_text(first),
           shape_text(second));
    }
    if (*size == 1) *size = other;
    ++size;
  }
  return result;
}

}  // namespace moemesh::meta
