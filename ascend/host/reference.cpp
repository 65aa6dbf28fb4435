#include "host/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <set>

namespace moe_ascend {
namespace {

using Values = std::vector<double>;

constexpr double kFloatStep = 0x1p-23;
// Of a value that has passed through a card's Exp and Div.
constexpr double kFunctionError = 1e-5;

double square(double value) { return value * value; }
double value_or(const std::vector<float>& values, size_t at, double otherwise) {
  return values.empty() ? otherwise : values[at];
}

Values row_of(Type type, const std::vector<uint16_t>& matrix, size_t row, size_t length) {
  Values values(length);
  for (size_t i = 0; i < length; ++i) {
    const uint16_t bits = matrix[row * length + i];
    values[i] = type == Type::kInt8 ? static_cast<int8_t>(bits) : double{decode(type, bits)};
  }
  return values;
}

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Values sorted_down(Values values) {
  std::sort(values.begin(), values.end(), std::greater<>());
  return values;
}

// --- Routing

Values logits_of(const Problem& problem, size_t token) {
  const auto hidden = static_cast<size_t>(problem.size.hidden);
  const Values x = row_of(problem.type, problem.x, token, hidden);
  Values logits(static_cast<size_t>(problem.size.experts));
  for (size_t e = 0; e < logits.size(); ++e) {
    logits[e] = value_or(problem.logit_bias, e, 0);
    for (size_t h = 0; h < hidden; ++h) {
      const size_t at = problem.routing.transpose_gate ? e * hidden + h : h * logits.size() + e;
      logits[e] += x[h] * decode(problem.type, problem.w_gate[at]);
    }
  }
  return logits;
}

Values scores_of(Score kind, Values values) {
  const double top = *std::max_element(values.begin(), values.end());
  for (double& z : values) {
    if (kind == Score::kSoftmax) z = std::exp(z - top);
    if (kind == Score::kSigmoid) z = 1 / (1 + std::exp(-z));
    if (kind == Score::kSqrtSoftplus) z = std::sqrt(z > 40 ? z : std::log1p(std::exp(z)));
  }
  const double sum =
      kind == Score::kSoftmax ? std::accumulate(values.begin(), values.end(), 0.0) : 1;
  for (double& score : values) score /= sum;
  return values;
}

// The keys with those of the other groups at -infinity. `favoured` groups win a close call.
Values within_best_groups(const RoutingOptions& options, Values keys,
                          const std::set<size_t>& favoured, double margin) {
  const size_t size = keys.size() / static_cast<size_t>(options.groups);
  std::vector<std::pair<double, size_t>> groups;
  for (size_t first = 0; first < keys.size(); first += size) {
    const Values best = sorted_down({&keys[first], &keys[first] + size});
    const bool adds_second = options.group_score == GroupScore::kTop2 && size > 1;
    const double bonus = favoured.count(first / size) != 0 ? margin : 0;
    groups.emplace_back(-(best[0] + (adds_second ? best[1] : 0) + bonus), first);
  }
  std::sort(groups.begin(), groups.end());
  for (auto i = static_cast<size_t>(options.top_groups); i < groups.size(); ++i) {
    std::fill_n(&keys[groups[i].second], size, -INFINITY);
  }
  return keys;
}

bool is_routed_right(const Problem& problem, size_t token, const int32_t* ids) {
  const RoutingOptions& options = problem.routing;
  const bool by_score = !problem.select_bias.empty() || (options.top_groups < options.groups &&
                                                         options.group_score == GroupScore::kTop2);
  Values keys = logits_of(problem, token);
  if (by_score) keys = scores_of(options.score, keys);
  for (size_t e = 0; e < keys.size(); ++e) keys[e] += value_or(problem.select_bias, e, 0);
  const double margin = by_score ? 1e-5 : 1e-4;

  std::set<size_t> distinct, groups;
  for (int64_t k = 0; k < options.top_k; ++k) {
    const auto id = static_cast<size_t>(ids[k]);
    if (id >= keys.size() || !distinct.insert(id).second) return false;
    groups.insert(id / (keys.size() / static_cast<size_t>(options.groups)));
  }
  for (const double lean : {margin, -margin}) {
    const Values open = within_best_groups(options, keys, groups, lean);
    const Values best = sorted_down(open);
    const auto is_in_place = [&](int32_t id, double key) {
      return std::fabs(open[static_cast<size_t>(id)] - key) < margin;
    };
    if (std::equal(ids, ids + options.top_k, best.begin(), is_in_place)) return true;
  }
  return false;
}

// --- The FFN

struct Noisy {
  double value, deviation;
};

double activation_of(const Problem& problem, double gate, double up) {
  const FfnOptions& options = problem.ffn;
  const double limit = options.clamp > 0 ? options.clamp : INFINITY;
  const bool is_situ = options.activation == Activation::kSitu;
  const bool caps_result = options.activation == Activation::kCappedSilu;
  up = is_situ && options.clamp > 0 ? limit * std::tanh(up / limit) : std::clamp(up, -limit, limit);
  up += options.up_offset;
  const double z = !problem.gated ? up : is_situ || caps_result ? gate : std::min(gate, limit);
  double activated = square(std::max(z, 0.0));
  if (options.activation == Activation::kSilu) activated = z / (1 + std::exp(-options.alpha * z));
  if (caps_result) activated = std::min(z / (1 + std::exp(-options.alpha * z)), limit);
  if (is_situ) activated = options.alpha * std::tanh(z / options.alpha) / (1 + std::exp(-z));
  if (options.activation == Activation::kGeluTanh) {
    activated = z / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z)));
  }
  return problem.gated ? activated * up : activated;
}

Noisy noisy_activation(const Problem& problem, Noisy gate, Noisy up) {
  const double value = activation_of(problem, gate.value, up.value);
  // Several deviations away, since the slope may be 0 here and not close by.
  constexpr double kReach = 4;
  double by_gate = 0, by_up = 0;
  for (const double step : {-kReach, kReach}) {
    const auto change = [&](double g, double u) {
      return std::fabs(activation_of(problem, gate.value + g, up.value + u) - value) / kReach;
    };
    by_gate = std::max(by_gate, change(step * gate.deviation, 0));
    by_up = std::max(by_up, change(0, step * up.deviation));
  }
  return {value, std::hypot(by_gate, by_up, kFunctionError * value)};
}

// Of an error that is uniform within a step of 1 / 127 of the row's largest value.
double int8_deviation(const Values& row) {
  const auto [lowest, highest] = std::minmax_element(row.begin(), row.end());
  return std::max(-*lowest, *highest) / 127 / std::sqrt(12);
}

// One expert and the slots that chose it.
class ExpertReference {
 public:
  ExpertReference(const Problem& problem, size_t expert)
      : problem_(problem),
        expert_(expert),
        hidden_(static_cast<size_t>(problem.size.hidden)),
        width_(static_cast<size_t>(problem.size.width)) {}

  void add_slot(size_t slot, double weight) {
    const size_t token = slot / static_cast<size_t>(problem_.size.top_k);
    Values x = row_of(problem_.type, problem_.x, token, hidden_);
    for (double& value : x) value *= weight;
    // The second part stands for the rounding of float32 sums.
    const double deviation =
        (is_int8() ? int8_deviation(x) : 0) + kFloatStep * std::sqrt(dot(x, x));
    Values squares(hidden_);
    std::transform(x.begin(), x.end(), squares.begin(), square);
    slots_.push_back({slot, x, squares, deviation, Values(width_), Values(width_)});
  }

  void write(Expected& out) {
    if (slots_.empty()) return;
    activate();
    Values variances(slots_.size() * hidden_);
    for (size_t i = 0; i < width_; ++i) {
      const Values down = stacked_row(kDownProjection, i);
      const Values roundings = rounding_variances(down);
      for (size_t n = 0; n < slots_.size(); ++n) {
        double* sum = &out.values[slots_[n].number * hidden_];
        for (size_t h = 0; h < hidden_; ++h) {
          sum[h] += slots_[n].activations[i] * down[h];
          variances[n * hidden_ + h] += slots_[n].variances[i] * down[h] * down[h] +
                                        square(slots_[n].activations[i]) * roundings[h];
        }
      }
    }
    for (size_t at = 0; at < variances.size(); ++at) {
      const size_t place = slots_[at / hidden_].number * hidden_ + at % hidden_;
      const Noisy y =
          finished(kDownProjection, at % hidden_, {out.values[place], std::sqrt(variances[at])});
      out.values[place] = y.value;
      out.deviations[place] = y.deviation;
    }
  }

 private:
  struct Slot {
    size_t number;
    Values x, x_squares;
    double x_deviation;
    Values activations, variances;
  };

  bool is_int8() const { return problem_.matrix_type == Type::kInt8; }

  Values stacked_row(size_t projection, size_t i) const {
    const size_t row = (3 * expert_ + projection) * width_ + i;
    if (!problem_.has_groups()) {
      return row_of(problem_.matrix_type, problem_.expert_weights, row, hidden_);
    }
    const Groups& groups = problem_.groups[projection];
    const bool is_down = projection == kDownProjection;
    const size_t inputs = is_down ? width_ : hidden_;
    const auto size = static_cast<size_t>(groups.size);
    Values weights = row_of(Type::kInt8, problem_.expert_weights, row, hidden_);
    for (size_t h = 0; h < hidden_; ++h) {
      const size_t in = is_down ? i : h;
      const size_t out = is_down ? expert_ * hidden_ + h : expert_ * width_ + i;
      const size_t group = groups.of_inputs.empty()
                               ? in / size
                               : static_cast<size_t>(groups.of_inputs[expert_ * inputs + in]);
      const size_t at = out * ((inputs + size - 1) / size) + group;
      if (groups.bits == 4) weights[h] -= groups.zero_points.empty() ? 8 : groups.zero_points[at];
      weights[h] *= decode_float16(groups.scales[at]);
    }
    return weights;
  }

  // Weights with groups are rounded to float16.
  Values rounding_variances(Values weights) const {
    for (double& weight : weights) {
      weight = problem_.has_groups() ? square(rounding_deviation(Type::kFloat16, weight)) : 0;
    }
    return weights;
  }

  Noisy finished(int projection, size_t output, Noisy sum) const {
    const ProjectionVectors& vectors = problem_.vectors[projection];
    const size_t at = expert_ * static_cast<size_t>(problem_.outputs_of(projection)) + output;
    const double factor = value_or(vectors.row_scales, at, 1) * value_or(vectors.scale, expert_, 1);
    const double bias = value_or(vectors.bias, at, 0);
    return {sum.value * factor + bias,
            std::fabs(sum.deviation * factor) + kFloatStep * std::fabs(bias)};
  }

  void activate() {
    for (size_t i = 0; i < width_; ++i) {
      const Values rows[] = {stacked_row(kGateProjection, i), stacked_row(kUpProjection, i)};
      const double norms[] = {std::sqrt(dot(rows[0], rows[0])), std::sqrt(dot(rows[1], rows[1]))};
      const Values roundings[] = {rounding_variances(rows[0]), rounding_variances(rows[1])};
      for (Slot& slot : slots_) {
        const auto project = [&](int p) {
          const double of_weights =
              problem_.has_groups() ? std::sqrt(dot(slot.x_squares, roundings[p])) : 0;
          return finished(p, i, {dot(slot.x, rows[p]), slot.x_deviation * norms[p] + of_weights});
        };
        const Noisy a =
            noisy_activation(problem_, project(kGateProjection), project(kUpProjection));
        slot.activations[i] = a.value;
        slot.variances[i] = square(a.deviation);
      }
    }
    for (Slot& slot : slots_) {
      const double step_deviation = int8_deviation(slot.activations);
      const Type type = problem_.has_groups() ? Type::kFloat16 : problem_.type;
      for (size_t i = 0; i < width_; ++i) {
        slot.variances[i] +=
            square(is_int8() ? step_deviation : rounding_deviation(type, slot.activations[i]));
      }
    }
  }

  const Problem& problem_;
  size_t expert_, hidden_, width_;
  std::vector<Slot> slots_;
};

Expected zeros(size_t count, int64_t independent_errors) {
  return {Values(count), Values(count), static_cast<double>(independent_errors)};
}

Expected rounded_to(Type type, Expected expected) {
  for (size_t i = 0; i < expected.values.size(); ++i) {
    expected.deviations[i] =
        std::hypot(expected.deviations[i], rounding_deviation(type, expected.values[i]));
  }
  return expected;
}

}  // namespace

int64_t count_misrouted(const Problem& problem, const std::vector<int32_t>& ids) {
  const auto top_k = static_cast<size_t>(problem.size.top_k);
  int64_t misrouted = 0;
  for (size_t token = 0; token < ids.size() / top_k; ++token) {
    if (!is_routed_right(problem, token, &ids[token * top_k])) ++misrouted;
  }
  return misrouted;
}

Expected reference_weights(const Problem& problem, const std::vector<int32_t>& ids) {
  const RoutingOptions& options = problem.routing;
  const auto top_k = static_cast<size_t>(problem.size.top_k);
  Expected weights = zeros(ids.size(), problem.size.tokens);
  for (size_t first = 0; first < ids.size(); first += top_k) {
    const Values logits = logits_of(problem, first / top_k);
    const Values scores = scores_of(options.score, logits);
    // No score changes by a larger share of itself than its logit changes.
    const double logit_error =
        kFloatStep * std::sqrt(static_cast<double>(problem.size.hidden) * dot(logits, logits) /
                               static_cast<double>(logits.size()));
    double sum = options.epsilon;
    for (size_t slot = first; slot < first + top_k; ++slot) {
      sum += weights.values[slot] = scores.at(static_cast<size_t>(ids[slot]));
    }
    for (size_t slot = first; slot < first + top_k; ++slot) {
      weights.values[slot] *= options.scale / (options.renormalize ? sum : 1);
      // float32 scores end near 1e-38.
      weights.deviations[slot] = weights.values[slot] * (logit_error + kFunctionError) + 1e-37;
    }
  }
  return rounded_to(problem.weights_type, weights);
}

Expected reference_expert_out(const Problem& problem, const std::vector<int32_t>& ids,
                              const Values& weights) {
  const Dimensions& size = problem.size;
  const auto used = std::count_if(ids.begin(), ids.end(), [](int32_t id) { return id >= 0; });
  Expected out = zeros(ids.size() * static_cast<size_t>(size.hidden),
                       (used / size.top_k + 1) * std::min(size.hidden, size.width / 4 + 1));
  for (int32_t expert = 0; expert < size.experts; ++expert) {
    ExpertReference reference(problem, static_cast<size_t>(expert));
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      if (ids[slot] == expert) reference.add_slot(slot, problem.weight_input ? weights[slot] : 1);
    }
    reference.write(out);
  }
  return rounded_to(problem.expert_out_type, out);
}

Expected reference_y(const Problem& problem, const Values& expert_out, const Values& weights) {
  const auto hidden = static_cast<size_t>(problem.size.hidden);
  const int64_t count = problem.size.tokens * problem.size.hidden;
  Expected y = zeros(static_cast<size_t>(count), count);
  for (size_t slot = 0; slot < weights.size(); ++slot) {
    const size_t first = slot / static_cast<size_t>(problem.size.top_k) * hidden;
    for (size_t h = 0; h < hidden; ++h) {
      const double term = weights[slot] * expert_out[slot * hidden + h];
      y.values[first + h] += term;
      y.deviations[first + h] += kFloatStep * std::fabs(term);
    }
  }
  return rounded_to(problem.y_type, y);
}

bool print_accuracy(const char* name, const Values& result, const Expected& expected) {
  const Accuracy accuracy = measure_accuracy(result, expected);
  std::printf("  %-12s %s\n", name, accuracy.text().c_str());
  return accuracy.passes();
}

bool print_layer_check(const Problem& problem, const DeviceLayer& layer) {
  const std::vector<int32_t> ids = layer.ids();
  const int64_t misrouted = count_misrouted(problem, ids);
  std::printf("\nAccuracy against float64\n  %s misrouted tokens\n",
              std::to_string(misrouted).c_str());
  if (misrouted != 0) return false;
  const Values weights = layer.weights();
  const Values expert_out = layer.expert_out();
  bool passed = print_accuracy("weights", weights, reference_weights(problem, ids));
  passed &= print_accuracy("expert_out", expert_out, reference_expert_out(problem, ids, weights));
  passed &= print_accuracy("y", layer.y(), reference_y(problem, expert_out, weights));
  return passed;
}

}  // namespace moe_ascend
