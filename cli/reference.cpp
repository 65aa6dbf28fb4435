#include "reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <optional>
#include <span>

#include "progress.h"

namespace moemesh::cli {
namespace {

using Vector = std::vector<double>;
using Batch = std::vector<Vector>;

constexpr double kTieMargin = 2e-5;
constexpr double kExcluded = -std::numeric_limits<double>::infinity();

Vector to_vector(const Tensor& tensor) {
  const Tensor values = tensor.to(DType::Float64).contiguous();
  return {values.data<double>(), values.data<double>() + values.numel()};
}

Tensor slice_of(const Tensor& tensor, int64_t expert) {
  return tensor.defined() ? tensor.select(0, expert) : Tensor();
}

double dot(const float* weights, const Vector& x) {
  std::array<double, 4> sums{};  // one chain of additions would take four times as long
  size_t at = 0;
  for (; at + 4 <= x.size(); at += 4) {
    for (size_t lane = 0; lane < 4; ++lane) sums[lane] += weights[at + lane] * x[at + lane];
  }
  for (; at < x.size(); ++at) sums[0] += weights[at] * x[at];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

/// weight [out, in] times each of the batch, times the scale and plus the bias if there are such.
Batch project(const Tensor& weight, const Batch& batch, const Tensor& bias = {},
              const Tensor& scale = {}) {
  const double factor = scale.defined() ? to_vector(scale).front() : 1;
  const Tensor values = dequantize(weight).contiguous();
  Batch result(batch.size(), bias.defined() ? to_vector(bias) : Vector(weight.size(0)));
  for (int64_t row = 0; row < weight.size(0); ++row) {
    const float* weights = values.data<float>() + row * weight.size(1);
    for (size_t item = 0; item < batch.size(); ++item)
      result[item][row] += factor * dot(weights, batch[item]);
  }
  return result;
}

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

void add_scaled(Vector& sum, double factor, const Vector& term) {
  for (size_t at = 0; at < sum.size(); ++at) sum[at] += factor * term[at];
}

Vector scores_of(Vector logits, Score kind) {
  const double top = *std::max_element(logits.begin(), logits.end());
  for (double& value : logits) {
    if (kind == Score::Softmax) value = std::exp(value - top);
    if (kind == Score::Sigmoid) value = sigmoid(value);
    if (kind == Score::SqrtSoftplus) {
      value = std::sqrt(std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value))));
    }
  }
  const double total =
      kind == Score::Softmax ? std::accumulate(logits.begin(), logits.end(), 0.0) : 1;
  for (double& value : logits) value /= total;
  return logits;
}

/// The places of the `count` largest values, best first.
std::vector<int64_t> best_places(std::span<const double> values, int64_t count) {
  std::vector<int64_t> left(values.size());
  std::iota(left.begin(), left.end(), 0);
  std::vector<int64_t> best;
  while (std::ssize(best) < count && !left.empty()) {
    const auto next = std::max_element(left.begin(), left.end(),
                                       [&](int64_t a, int64_t b) { return values[a] < values[b]; });
    best.push_back(*next);
    left.erase(next);
  }
  return best;
}

Vector keep_best_groups(const Vector& merits, const RoutingOptions& options) {
  const int64_t size = std::ssize(merits) / options.groups;
  Vector group_merits(options.groups);
  for (int64_t group = 0; group < options.groups; ++group) {
    const std::span<const double> members(&merits[group * size], size);
    for (const int64_t at : best_places(members, options.group_score == GroupScore::Max ? 1 : 2)) {
      group_merits[group] += members[at];
    }
  }
  Vector kept(merits.size(), kExcluded);
  for (const int64_t group : best_places(group_merits, options.top_groups)) {
    std::copy_n(&merits[group * size], size, &kept[group * size]);
  }
  return kept;
}

struct Visit {
  size_t token;
  double weight;
};

/// The tokens that visit each expert.
std::vector<std::vector<Visit>> route(const LayerSpec& spec, const Batch& x,
                                      const Vector& tie_ids) {
  const RoutingOptions& options = spec.routing;
  const Batch logits = project(spec.router, x, options.logit_bias);
  std::vector<std::vector<Visit>> visits(spec.num_experts());
  for (size_t token = 0; token < x.size(); ++token) {
    const Vector scores = scores_of(logits[token], options.score);
    Vector merits = scores;
    if (options.select_bias.defined()) add_scaled(merits, 1, to_vector(options.select_bias));
    for (int64_t slot = 0; slot < spec.top_k; ++slot) {
      double& merit = merits.at(static_cast<size_t>(tie_ids[token * spec.top_k + slot]));
      merit += kTieMargin * std::abs(merit);
    }
    const std::vector<int64_t> ids = best_places(keep_best_groups(merits, options), spec.top_k);
    double total = options.renormalize_epsilon;
    for (const int64_t id : ids) total += scores[id];
    for (const int64_t id : ids) {
      visits[id].push_back({token, options.scale * scores[id] / (options.renormalize ? total : 1)});
    }
  }
  return visits;
}

double activate(double value, const ExpertOptions& options, double limit) {
  const double silu = value * sigmoid(options.alpha * value);
  switch (options.activation) {
    case Activation::Silu:
      return silu;
    case Activation::CappedSilu:
      return std::min(silu, limit);
    case Activation::Relu2:
      return value < 0 ? 0 : value * value;
    case Activation::Situ:
      return options.alpha * std::tanh(value / options.alpha) * sigmoid(value);
    case Activation::GeluTanh:
      break;
  }
  const double inner = std::sqrt(2 / std::numbers::pi) * (value + 0.044715 * std::pow(value, 3));
  return value / 2 * (1 + std::tanh(inner));
}

double hidden_value(std::optional<double> gate, double up, const ExpertOptions& options) {
  const double limit = options.clamp.value_or(std::numeric_limits<float>::infinity());
  const bool is_soft = options.activation == Activation::Situ;
  up = is_soft && std::isfinite(limit) ? limit * std::tanh(up / limit)
                                       : std::clamp(up, -limit, limit);
  up += options.up_offset;
  if (!gate) return activate(up, options, limit);
  const bool caps_first = !is_soft && options.activation != Activation::CappedSilu;
  return activate(caps_first ? std::min(*gate, limit) : *gate, options, limit) * up;
}

Batch normed(Batch x, const Tensor& weight, double epsilon) {
  if (!weight.defined()) return x;
  const Vector factors = to_vector(weight);
  for (Vector& row : x) {
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    const double root = std::sqrt(squares / static_cast<double>(row.size()) + epsilon);
    for (size_t at = 0; at < row.size(); ++at) row[at] *= factors[at] / root;
  }
  return x;
}

Batch run_expert(const ExpertWeights& weights, int64_t expert, const ExpertOptions& options,
                 const Batch& x) {
  const auto apply = [&](const Tensor& stack, const Batch& input, const Tensor& biases,
                         const Tensor& scales) {
    return project(slice_of(stack, expert), input, slice_of(biases, expert),
                   slice_of(scales, expert));
  };
  Batch inner = apply(weights.up, x, options.up_bias, options.up_scale);
  const Batch gates = weights.gate.defined()
                          ? apply(weights.gate, x, options.gate_bias, options.gate_scale)
                          : Batch();
  for (size_t item = 0; item < x.size(); ++item) {
    for (size_t at = 0; at < inner[item].size(); ++at) {
      const auto gate = gates.empty() ? std::nullopt : std::optional(gates[item][at]);
      inner[item][at] = hidden_value(gate, inner[item][at], options);
    }
  }
  return apply(weights.down, inner, options.down_bias, options.down_scale);
}

Batch routed_experts(const LayerSpec& spec, const Batch& x,
                     const std::vector<std::vector<Visit>>& visits) {
  Progress progress("running the reference");
  Batch y(x.size(), Vector(spec.experts.down.size(1)));
  for (int64_t expert = 0; expert < spec.num_experts(); ++expert) {
    progress.update(expert, spec.num_experts());
    if (visits[expert].empty()) continue;
    Batch inputs;
    for (const Visit& visit : visits[expert]) {
      add_scaled(inputs.emplace_back(x[visit.token].size()), spec.weight_input ? visit.weight : 1,
                 x[visit.token]);
    }
    const Batch outputs = run_expert(spec.experts, expert, spec.expert_options, inputs);
    for (size_t item = 0; item < outputs.size(); ++item) {
      const Visit& visit = visits[expert][item];
      add_scaled(y[visit.token], spec.weight_input ? 1 : visit.weight, outputs[item]);
    }
  }
  return y;
}

void add_shared_expert(const LayerSpec& spec, const Batch& x, Batch& y) {
  ExpertOptions options = spec.expert_options;
  options.gate_bias = options.up_bias = options.down_bias = {};
  if (spec.shared_clamp) options.clamp = spec.shared_clamp;
  options.gate_scale = spec.shared_gate_scale;
  options.up_scale = spec.shared_up_scale;
  options.down_scale = spec.shared_down_scale;
  const Batch outputs = run_expert(spec.shared, 0, options, x);
  const Batch logits = spec.shared_router.defined() ? project(spec.shared_router, x) : Batch();
  for (size_t token = 0; token < x.size(); ++token) {
    add_scaled(y[token], logits.empty() ? 1 : sigmoid(logits[token][0]), outputs[token]);
  }
}

}  // namespace

std::vector<double> reference_layer(const LayerSpec& spec, const Tensor& x, const Tensor& tie_ids) {
  Batch tokens;
  for (int64_t token = 0; token < x.size(0); ++token)
    tokens.push_back(to_vector(x.select(0, token)));
  const auto visits =
      route(spec, normed(tokens, spec.router_norm, spec.norm_epsilon), to_vector(tie_ids));
  const Batch inputs = normed(tokens, spec.experts_norm, spec.norm_epsilon);
  const bool is_latent = spec.latent_in.defined();
  Batch y = routed_experts(spec, is_latent ? project(spec.latent_in, inputs) : inputs, visits);
  y = normed(y, spec.latent_norm, spec.norm_epsilon);
  if (is_latent) y = project(spec.latent_out, y);
  if (spec.shared.up.defined()) add_shared_expert(spec, tokens, y);

  Vector flat;
  for (const Vector& row : y) flat.insert(flat.end(), row.begin(), row.end());
  return flat;
}

}  // namespace moemesh::cli
