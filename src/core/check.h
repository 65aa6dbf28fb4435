#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

#include "moemesh/error.h"
#include "moemesh/tensor.h"

namespace moemesh {

template <class Exception = InvalidArgument, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(fmt::format(message, std::forward<Args>(args)...));
}

/// Throws the current exception again. A wrong argument or a failed allocation gets the name of the
/// op, if there is one.
[[noreturn]] void rethrow_naming(std::string_view op);

/// "[2, 3]"
std::string shape_text(const Dims& shape);

/// "float16 [2, 3]"
std::string describe(const Tensor& tensor);

/// The product of the sizes. Throws if one is negative or the product passes 2^56.
int64_t checked_numel(const Dims& shape);

/// For a `value` of 0 or more. No `unit` overflows it: a scale's span may be of any size.
constexpr int64_t ceil_div(int64_t value, int64_t unit) {
  // A small call makes dozens of these, and a division takes as long as twenty other steps.
  if (value <= unit) return value > 0 ? 1 : 0;
  return (value - 1) / unit + 1;
}
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

/// The names of the formats that qualify, with commas between them.
std::string format_names(bool (*qualifies)(DType));

std::string lower_case(std::string_view name);

}  // namespace moemesh
