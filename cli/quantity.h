// Values such as "128 GB" or "50us". CLI::AsNumberWithUnit would round them to six digits, refuse
// "µs", and take a unit without a number.
#pragma once

#include <optional>
#include <string>

namespace moemesh::cli {

enum class Quantity { Bytes, MemoryRate, LinkRate, Flops, Seconds };

/// In bytes, operations and seconds. Nothing unless the text has one clear meaning.
std::optional<double> parse_quantity(const std::string& text, Quantity quantity);

}  // namespace moemesh::cli
