// Inputs that the check programs make on the host, and the float64 value of a product.
#pragma once

#include <cmath>
#include <numeric>
#include <random>
#include <stdexcept>

#include "host/accuracy.h"
#include "host/problem.h"

namespace moe_ascend {

// [T, K]: distinct experts for each token, the same in every program.
inline std::vector<int32_t> random_ids(const Dimensions& size) {
  if (size.top_k > size.experts) throw std::invalid_argument("K must be at most E");
  std::mt19937 random(1);
  std::vector<int32_t> experts(static_cast<size_t>(size.experts)), ids;
  std::iota(experts.begin(), experts.end(), 0);
  for (int64_t slot = 0; slot < size.tokens * size.top_k; ++slot) {
    const auto k = static_cast<size_t>(slot % size.top_k);
    std::swap(experts[k], experts[k + random() % (experts.size() - k)]);
    ids.push_back(experts[k]);
  }
  return ids;
}

// Seeded numbers within `reach` of `centre`, as a dtype holds them.
struct Samples {
  Samples(Type type, int64_t count, float reach, uint64_t seed, float centre = 0) {
    const size_t size = size_of(type);
    bytes.resize(static_cast<size_t>(count) * size);
    for (const float wanted : random_floats(count, centre, reach, seed)) {
      const bool is_code = type == Type::kInt8;
      const uint32_t bits =
          is_code ? static_cast<uint32_t>(std::lrint(wanted)) : encode(type, wanted);
      std::memcpy(&bytes[values.size() * size], &bits, size);
      values.push_back(is_code ? std::rint(wanted) : decode(type, bits));
    }
  }

  std::vector<uint8_t> bytes;
  std::vector<double> values;
};

// Appends the sum of term(0) to term(count - 1), as a device adds it in float32 and rounds it.
template <typename Term>
void expect_sum(Expected& expected, int64_t count, Type rounded_to, Term term) {
  double sum = 0, energy = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double value = term(i);
    sum += value;
    energy += value * value;
  }
  // Each addition rounds a partial sum, which goes from the terms' norm to about the result.
  const double partial_sum = std::max(std::sqrt(energy), std::fabs(sum));
  const double of_additions = 0x1p-23 * partial_sum * std::sqrt(static_cast<double>(count));
  expected.values.push_back(sum);
  expected.deviations.push_back(std::hypot(of_additions, rounding_deviation(rounded_to, sum)));
  ++expected.independent_errors;
}

}  // namespace moe_ascend
