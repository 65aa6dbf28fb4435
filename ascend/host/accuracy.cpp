#include "host/accuracy.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace moe_ascend {

double rounding_deviation(Type type, double value) {
  const double roundoff = type == Type::kFloat16    ? 0x1p-11
                          : type == Type::kBfloat16 ? 0x1p-8
                                                    : 0x1p-24;
  const double smallest_normal = type == Type::kFloat16 ? 0x1p-14 : 0x1p-126;
  return roundoff * std::max(std::fabs(value), smallest_normal) / std::sqrt(3);
}

Accuracy measure_accuracy(const std::vector<double>& result, const Expected& expected) {
  Accuracy accuracy{};
  double error_energy = 0, energy = 0, allowed_energy = 0, along_values = 0, in_deviations = 0;
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const double value = expected.values[i];
    const double deviation = expected.deviations[i];
    const double error = result.at(i) - value;
    accuracy.max_error = std::max(accuracy.max_error, std::fabs(error));
    accuracy.worst = std::max(accuracy.worst, std::fabs(error) / (6 * deviation));
    in_deviations += error / deviation * error / deviation;
    error_energy += error * error;
    energy += value * value;
    allowed_energy += deviation * deviation;
    along_values += error * value;
  }
  if (expected.values.empty()) return accuracy;
  // Few errors may all be large, or all point one way, by chance.
  const double chance = 1 / std::sqrt(expected.independent_errors);
  const auto count = static_cast<double>(expected.values.size());
  accuracy.spread = std::sqrt(in_deviations / count) / (1.25 + 3 * chance);
  if (energy == 0) return accuracy;
  accuracy.relative_error = std::sqrt(error_energy / energy);
  // Rounding small values to 0 shrinks a result by up to the errors' share of its energy. The floor
  // is for a card's Exp and Div, whose errors may lean one way.
  const double share = allowed_energy / energy;
  const double allowed_gain = 5 * chance * std::sqrt(share) + share + 1e-4;
  accuracy.gain = std::fabs(along_values / energy) / allowed_gain;
  return accuracy;
}

std::string Accuracy::text() const {
  char line[160];
  std::snprintf(
      line, sizeof line,
      "max error %.1e, relative %.1e; of the bounds: worst %.2f, spread %.2f, gain %.2f: %s",
      max_error, relative_error, worst, spread, gain, passes() ? "ok" : "FAILED");
  return line;
}

}  // namespace moe_ascend
