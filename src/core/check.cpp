#include "core/check.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace moemesh {

void rethrow_naming(std::string_view op) {
  const auto lacks_name = [&](const std::exception& error) {
    const std::string_view text = error.what();
    return !op.empty() && !(text.starts_with(op) && text.substr(op.size()).starts_with(": "));
  };
  try {
    throw;
  } catch (const InvalidArgument& error) {
    if (lacks_name(error)) fail("{}: {}", op, error.what());
    throw;
  } catch (const OutOfMemory& error) {
    if (lacks_name(error)) throw OutOfMemory(op, error);
    throw;
  }
}

std::string shape_text(const Dims& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string describe(const Tensor& tensor) {
  if (!tensor.defined()) return "no tensor";
  return fmt::format("{}{}{} {}", tensor.is_distributed() ? "DistTensor of " : "",
                     tensor.storage().is_packed() ? "packed " : "", dtype_name(tensor.dtype()),
                     shape_text(tensor.shape()));
}

int64_t checked_numel(const Dims& shape) {
  // Leaves room to multiply by an element's size without overflow.
  constexpr int64_t kMostValues = int64_t{1} << 56;
  int64_t extent = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) fail("shape {} has a negative size", shape_text(shape));
    empty = empty || size == 0;
    if (__builtin_mul_overflow(extent, std::max<int64_t>(size, 1), &extent) ||
        extent > kMostValues) {
      fail("shape {} is too large", shape_text(shape));
    }
  }
  return empty ? 0 : extent;
}

}  // namespace moemesh
