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

Values row_of(const Problem& problem, const std::vector<uint16_t>& matrix, size_t row,
              size_t length) {
  Values values(length);
  for (size_t i = 0; i < length; ++i) values[i] = decode(problem.type, matrix[row * length + i]);
  return values;
}

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Values logits_of(const Problem& problem, size_t token) {
  const auto hidden = static_cast<size_t>(problem.size.hidden);
  const Values x = row_of(problem, problem.x, token, hidden);
  Values logits(static_cast<size_t>(problem.size.experts));
  for (size_t e = 0; e < logits.size(); ++e) {
    for (size_t h = 0; h < hidden; ++h) {
      const size_t at = problem.routing.transpose_gate ? e * hidden + h : h * logits.size() + e;
      logits[e] += x[h] * decode(problem.type, problem.w_gate[at]);
    }
  }
  return logits;
}

Values scores_of(const Problem& problem, size_t token) {
  Values scores = logits_of(problem, token);
  if (problem.routing.score == Score::kSigmoid) {
    for (double& score : scores) score = 1 / (1 + std::exp(-score));
    return scores;
  }
  const double top = *std::max_element(scores.begin(), scores.end());
  for (double& score : scores) score = std::exp(score - top);
  const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores) score /= sum;
  return scores;
}

}  // namespace

int64_t count_misrouted(const Problem& problem, const std::vector<int32_t>& ids) {
  const auto top_k = static_cast<size_t>(problem.size.top_k);
  int64_t misrouted = 0;
  for (size_t token = 0; token < ids.size() / top_k; ++token) {
    const Values logits = logits_of(problem, token);
    Values sorted = logits;
    std::sort(sorted.begin(), sorted.end(), std::greater<>());
    std::set<size_t> right;
    for (size_t k = 0; k < top_k; ++k) {
      const auto id = static_cast<size_t>(ids[token * top_k + k]);
      if (id < logits.size() && std::fabs(logits[id] - sorted[k]) < 1e-4) right.insert(id);
    }
    if (right.size() != top_k) ++misrouted;
  }
  return misrouted;
}

Values reference_weights(const Problem& problem, const std::vector<int32_t>& ids) {
  const RoutingOptions& options = problem.routing;
  const auto top_k = static_cast<size_t>(problem.size.top_k);
  Values weights(ids.size());
  for (size_t first = 0; first < ids.size(); first += top_k) {
    const Values scores = scores_of(problem, first / top_k);
    double sum = options.epsilon;
    for (size_t slot = first; slot < first + top_k; ++slot) {
      weights[slot] = scores.at(static_cast<size_t>(ids[slot]));
      sum += weights[slot];
    }
    for (size_t slot = first; slot < first + top_k; ++slot) {
      weights[slot] *= options.scale / (options.renormalize ? sum : 1);
    }
  }
  return weights;
}

Values reference_expert_out(const Problem& problem, const std::vector<int32_t>& ids,
                            const Values& weights) {
  const auto hidden = static_cast<size_t>(problem.size.hidden);
  const auto width = static_cast<size_t>(problem.size.width);
  Values out(ids.size() * hidden);
  for (int32_t expert = 0; expert < problem.size.experts; ++expert) {
    std::vector<std::pair<size_t, Values>> inputs;
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      if (ids[slot] != expert) continue;
      Values x = row_of(problem, problem.x, slot / static_cast<size_t>(problem.size.top_k), hidden);
      for (double& value : x) value *= problem.weight_input ? weights[slot] : 1;
      inputs.emplace_back(slot, x);
    }
    const size_t first_row = static_cast<size_t>(expert) * 3 * width;
    for (size_t i = 0; i < width && !inputs.empty(); ++i) {
      const Values gate = row_of(problem, problem.expert_weights, first_row + i, hidden);
      const Values up = row_of(problem, problem.expert_weights, first_row + width + i, hidden);
      const Values down =
          row_of(problem, problem.expert_weights, first_row + 2 * width + i, hidden);
      for (const auto& [slot, x] : inputs) {
        const double g = dot(x, gate);
        const double activation = g / (1 + std::exp(-g)) * dot(x, up);
        for (size_t h = 0; h < hidden; ++h) out[slot * hidden + h] += activation * down[h];
      }
    }
  }
  return out;
}

Values reference_y(const Problem& problem, const Values& expert_out, const Values& weights) {
  const auto hidden = static_cast<size_t>(problem.size.hidden);
  Values y(static_cast<size_t>(problem.size.tokens) * hidden);
  for (size_t slot = 0; slot < weights.size(); ++slot) {
    double* sum = &y[slot / static_cast<size_t>(problem.size.top_k) * hidden];
    for (size_t h = 0; h < hidden; ++h) sum[h] += weights[slot] * expert_out[slot * hidden + h];
  }
  return y;
}

Reference reference_layer(const Problem& problem, const std::vector<int32_t>& ids) {
  Reference reference;
  reference.weights = reference_weights(problem, ids);
  reference.expert_out = reference_expert_out(problem, ids, reference.weights);
  reference.y = reference_y(problem, reference.expert_out, reference.weights);
  return reference;
}

Accuracy measure_accuracy(const Values& result, const Values& reference) {
  Accuracy accuracy{0, 0, 1, 0};
  const auto count = static_cast<double>(reference.size());
  for (size_t i = 0; i < reference.size(); ++i) {
    const double error = std::fabs(result.at(i) - reference[i]);
    accuracy.max_error = std::max(accuracy.max_error, error);
    accuracy.mean_error += error / count;
  }
  const double energy = dot(reference, reference);
  if (energy > 0) {
    accuracy.cosine = dot(result, reference) / std::sqrt(dot(result, result) * energy);
    accuracy.rms = std::sqrt(energy / count);
  }
  return accuracy;
}

std::string Accuracy::text() const {
  char line[160];
  std::snprintf(line, sizeof line, "max error %.2e, mean %.2e, cosine %.7f (rms %.2f): %s",
                max_error, mean_error, cosine, rms, passes() ? "ok" : "FAILED");
  return line;
}

bool print_routing_check(const Problem& problem, const std::vector<int32_t>& ids) {
  const int64_t misrouted = count_misrouted(problem, ids);
  std::printf("\nAccuracy against float64\n  %-24s %s\n", "misrouted tokens",
              std::to_string(misrouted).c_str());
  return misrouted == 0;
}

bool print_accuracy(const char* name, const Values& result, const Values& reference) {
  const Accuracy accuracy = measure_accuracy(result, reference);
  std::printf("  %-24s %s\n", name, accuracy.text().c_str());
  return accuracy.passes();
}

}  // namespace moe_ascend
