#pragma once

#include <cstddef>

#include "host/numbers.h"
#include "op_host/moe_options.h"

namespace moe_ascend {

// A dense row-major array in device memory. One without a shape is an input that is left out.
struct Array {
  void* data = nullptr;
  Type type = Type::kFloat16;
  Shape shape{};

  bool defined() const { return !shape.empty(); }

  size_t bytes() const {
    size_t total = defined() ? size_of(type) : 0;
    for (const int64_t dim : shape) total *= static_cast<size_t>(dim);
    return total;
  }
};

inline int64_t dtype_code(const Array& array) { return code_of(array.type); }

}  // namespace moe_ascend
