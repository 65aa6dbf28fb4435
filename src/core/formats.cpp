#include "core/formats.h"

#include <fmt/ranges.h>

#include <string>
#include <vector>

#include "core/check.h"

namespace moemesh {
namespace {

constexpr bool formats_follow_the_enum() {
  for (size_t index = 0; index < kFormats.size(); ++index) {
    if (static_cast<size_t>(kFormats.at(index).dtype) != index) return false;
  }
  return true;
}
static_assert(formats_follow_the_enum());

}  // namespace

std::string_view dtype_name(DType dtype) { return format_of(dtype).name; }

std::string lower_case(std::string_view name) {
  std::string lower(name);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return lower;
}

DType parse_dtype(std::string_view name) {
  const std::string lower = lower_case(name);
  if (lower == "f32" || lower == "fp32") return DType::Float32;
  if (lower == "f16" || lower == "fp16") return DType::Float16;
  if (lower == "bf16") return DType::BFloat16;
  for (const Format& format : kFormats) {
    if (format.name == lower) return format.dtype;
  }
  fail("unknown format '{}'; expected one of {}", name, format_names(is_weight_format));
}

std::string format_names(bool (*qualifies)(DType)) {
  std::vector<std::string_view> names;
  for (const Format& format : kFormats) {
    if (qualifies(format.dtype)) names.push_back(format.name);
  }
  return fmt::to_string(fmt::join(names, ", "));
}

}  // namespace moemesh
