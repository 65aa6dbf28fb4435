// How far a result may lie from float64, and whether it does.
#pragma once

#include <string>
#include <vector>

#include "host/numbers.h"

namespace moe_ascend {

// Exact values, and the standard deviation of the error that the dtypes allow in each.
struct Expected {
  std::vector<double> values, deviations;
  double independent_errors;  // how many of those errors do not go with one another
};

// The standard deviation of the error of rounding `value` to a floating-point type, at most.
double rounding_deviation(Type type, double value);

// The last three are shares of their bounds. NaN fails them.
struct Accuracy {
  double max_error;
  double relative_error;  // L2
  double worst;           // of any one value: 6 deviations
  double spread;          // of the errors' root mean square: 1.25 deviations
  double gain;            // of a factor common to all values, which rounding hardly causes

  bool passes() const { return worst <= 1 && spread <= 1 && gain <= 1; }
  std::string text() const;
};

Accuracy measure_accuracy(const std::vector<double>& result, const Expected& expected);

}  // namespace moe_ascend
