#include "quantity.h"

#include <CLI/StringTools.hpp>
#include <cmath>
#include <cstdlib>
#include <map>

namespace moemesh::cli {
namespace {

using Units = std::map<std::string, double>;

Units with_prefixes(const Units& bases) {
  Units units;
  for (const auto& [base, size] : bases) {
    units[base] = size;
    int power = 0;
    for (const std::string prefix : {"k", "m", "g", "t", "p"}) {
      units[prefix + base] = size * std::pow(1000, ++power);
      units[prefix + "i" += base] = size * std::pow(1024, power);
    }
  }
  return units;
}

Units units_of(Quantity quantity) {
  constexpr double kBit = 1.0 / 8;
  switch (quantity) {
    case Quantity::Bytes:
      return with_prefixes({{"", 1}, {"b", 1}});
    case Quantity::Flops:
      return with_prefixes({{"", 1}, {"flop", 1}, {"flops", 1}, {"flop/s", 1}, {"ops", 1}});
    case Quantity::Seconds:
      return {{"", 1},           {"s", 1},          {"ms", 1e-3}, {"us", 1e-6},
              {"\u00b5s", 1e-6}, {"\u03bcs", 1e-6}, {"ns", 1e-9}};
    default:
      return with_prefixes(
          {{"", 1}, {"b", 1}, {"b/s", 1}, {"bit", kBit}, {"bit/s", kBit}, {"bps", kBit}});
  }
}

}  // namespace

std::optional<double> parse_quantity(const std::string& text, Quantity quantity) {
  char* stop = nullptr;
  const double number = std::strtod(text.c_str(), &stop);
  std::string unit = CLI::detail::trim_copy(stop);
  if (unit.ends_with("Bps")) unit.replace(unit.size() - 2, 2, "/s");
  // For a link, a small b may as well mean bits.
  if (quantity == Quantity::LinkRate && (unit.ends_with("b") || unit.ends_with("b/s"))) return {};
  // A bare number counts only where nobody would have meant gigabytes or milliseconds by it.
  const bool is_time = quantity == Quantity::Seconds;
  if (unit.empty() && (is_time ? number >= 0.005 : number < 1e6)) return {};
  const Units units = units_of(quantity);
  const auto found = units.find(CLI::detail::to_lower(unit));
  if (stop == text.c_str() || found == units.end()) return {};
  const double value = number * found->second;
  return value >= (is_time ? 0 : 1) && value <= 1e18 ? std::optional(value) : std::nullopt;
}

}  // namespace moemesh::cli
