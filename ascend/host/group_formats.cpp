#include "host/group_formats.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace moe_ascend {
namespace {

// Where Problem::expert_weights has a weight.
size_t place_of(const Problem& problem, int projection, int64_t expert, int64_t out, int64_t in) {
  const bool is_down = projection == kDownProjection;
  const int64_t row = (3 * expert + projection) * problem.size.width + (is_down ? in : out);
  return static_cast<size_t>(row * problem.size.hidden + (is_down ? out : in));
}

}  // namespace

void fill_groups(Problem& problem, int projection, const std::string& format, int64_t size) {
  const int64_t experts = problem.size.experts;
  const int64_t outputs = problem.outputs_of(projection);
  const int64_t inputs = problem.inputs_of(projection);
  const bool has_zero_points = format == "awq" || format == "act-order";
  std::mt19937 random(static_cast<unsigned>(projection));
  Groups& groups = problem.groups[projection] = {};
  groups.bits = format == "q8_0" ? 8 : 4;
  const int64_t usual = has_zero_points ? std::max<int64_t>(std::gcd(inputs, 128), 32) : 32;
  groups.size = size == 0 ? usual : size;

  const size_t first = place_of(problem, projection, 0, 0, 0);
  const auto matrix = static_cast<size_t>(outputs * inputs);
  for (size_t at = first; at < problem.expert_weights.size(); at += 3 * matrix) {
    std::generate_n(&problem.expert_weights[at], matrix,
                    [&] { return static_cast<uint16_t>(random() >> (32 - groups.bits)); });
  }

  const double code_deviation = groups.bits == 8 ? 74 : has_zero_points ? 6.5 : 4.6;
  const auto step = static_cast<float>(problem.weight_deviation(projection) / code_deviation);
  const int64_t count = experts * outputs * ((inputs + groups.size - 1) / groups.size);
  for (const float scale : random_floats(count, step, step / 2, random())) {
    const bool is_negative = !has_zero_points && random() % 2 == 0;
    groups.scales.push_back(static_cast<uint16_t>(encode_float16(is_negative ? -scale : scale)));
    if (has_zero_points) groups.zero_points.push_back(static_cast<int8_t>(random() % 16));
  }
  for (int64_t expert = 0; format == "act-order" && expert < experts; ++expert) {
    for (int64_t in = 0; in < inputs; ++in) {
      groups.of_inputs.push_back(static_cast<int32_t>(in / groups.size));
    }
    std::shuffle(groups.of_inputs.end() - inputs, groups.of_inputs.end(), random);
  }
}

StoredCodes stored_codes(const Problem& problem, int projection) {
  const Groups& groups = problem.groups[projection];
  const int64_t outputs = problem.outputs_of(projection);
  const int64_t inputs = problem.inputs_of(projection);
  StoredCodes stored;
  std::vector<int32_t> order(static_cast<size_t>(inputs));
  size_t count = 0;
  for (int64_t expert = 0; expert < problem.size.experts; ++expert) {
    std::iota(order.begin(), order.end(), 0);
    if (!groups.of_inputs.empty()) {
      const int32_t* group = groups.of_inputs.data() + expert * inputs;
      std::stable_sort(order.begin(), order.end(),
                       [group](int32_t a, int32_t b) { return group[a] < group[b]; });
      stored.order.insert(stored.order.end(), order.begin(), order.end());
    }
    for (int64_t out = 0; out < outputs; ++out) {
      for (const int32_t in : order) {
        const uint16_t code =
            problem.expert_weights[place_of(problem, projection, expert, out, in)];
        if (groups.bits == 4 && count++ % 2 == 1) {
          stored.bytes.back() |= static_cast<uint8_t>(code << 4U);
        } else {
          stored.bytes.push_back(static_cast<uint8_t>(code));
        }
      }
    }
  }
  return stored;
}

}  // namespace moe_ascend
