// The CPU kernels of moe_routing_topk and its gradient.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>

#include "core/registry.h"
#include "cpu/gemm/linear.h"
#include "cpu/gemm/outer_sum.h"
#include "cpu/gemm/product.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {
namespace {

constexpr double kWorstKey = -std::numeric_limits<double>::infinity();

/// The best few of the candidates offered, best first. Among equals the earlier offer wins.
class Leaders {
 public:
  Leaders(Scratch::Frame& frame, int64_t places)
      : keys_(frame.span<double>(places)), ids_(frame.span<int64_t>(places)) {}

  void clear() { filled_ = 0; }

  void offer(int64_t id, double key) {
    const int64_t places = std::ssize(keys_);
    if (filled_ == places && !(key > keys_.back())) return;
    if (std::isnan(key)) key = kWorstKey;
    int64_t place = filled_ < places ? filled_++ : places - 1;
    for (; place > 0 && key > keys_[place - 1]; --place) {
      keys_[place] = keys_[place - 1];
      ids_[place] = ids_[place - 1];
    }
    keys_[place] = key;
    ids_[place] = id;
  }

  [[nodiscard]] std::span<const double> keys() const { return keys_; }
  [[nodiscard]] std::span<const int64_t> ids() const { return ids_; }

 private:
  std::span<double> keys_;
  std::span<int64_t> ids_;
  int64_t filled_ = 0;
};

std::span<const float> bias_values(Scratch::Frame& frame, const Tensor& bias) {
  if (!bias.defined()) return {};
  auto* values = frame.take<float>(padded(bias.size(0)));
  FloatRows(bias).read(0, 0, bias.size(0), values);
  return {values, values + bias.size(0)};
}

/// Turns one token's logits at a time into its choices. Scores are doubles, so that they neither
/// saturate into false ties nor underflow where the logits still differ.
class TokenRouter {
 public:
  TokenRouter(Scratch::Frame& frame, int64_t experts, int64_t top_k, const RoutingOptions& options)
      : options_(options),
        logit_bias_(bias_values(frame, options.logit_bias)),
        select_bias_(bias_values(frame, options.select_bias)),
        grouped_(options.top_groups < options.groups),
        keys_(frame.span<double>(experts)),
        kept_groups_(frame.span<int64_t>(options.top_groups)),
        best_(frame, top_k),
        best_groups_(frame, options.top_groups),
        best_in_group_(
            frame,
            options.group_score == GroupScore::Top2 && experts / options.groups > 1 ? 2 : 1) {}

  /// Adds the bias to the logits, and chooses.
  void route(float* logits) {
    for (size_t expert = 0; expert < logit_bias_.size(); ++expert)
      logits[expert] += logit_bias_[expert];
    // Every score rises with its logit, so only a bias or a sum of scores needs them all.
    const bool ranks_scores =
        !select_bias_.empty() || (grouped_ && options_.group_score == GroupScore::Top2);
    if (options_.score == Score::Softmax) prepare_softmax(logits, ranks_scores || !total_cancels());
    for (size_t expert = 0; expert < keys_.size(); ++expert) {
      keys_[expert] = ranks_scores ? score(logits[expert]) : logits[expert];
      if (!select_bias_.empty()) keys_[expert] += select_bias_[expert];
    }
    choose();

    double total = options_.renormalize_epsilon;
    const std::span<const int64_t> chosen = best_.ids();
    for (size_t slot = 0; slot < chosen.size(); ++slot)
      total += keys_[slot] = score(logits[chosen[slot]]);
    divides_ = options_.renormalize && total != 0;
    divisor_ = divides_ ? total : 1;
  }

  void write_choice(int64_t token, const StridedRows& ids, const StridedRows& weights) const {
    for (int64_t slot = 0; slot < std::ssize(best_.ids()); ++slot) {
      const auto id = static_cast<int32_t>(best_.ids()[slot]);
      const auto weight = static_cast<float>(keys_[slot] / divisor_ * options_.scale);
      std::memcpy(ids.address(token, slot), &id, sizeof id);
      std::memcpy(weights.address(token, slot), &weight, sizeof weight);
    }
  }

  /// The gradient of the logits that were routed, from that of the chosen weights.
  void write_gradient(const float* logits, const float* weights_grad, float* logits_grad) const {
    const std::span<const int64_t> chosen = best_.ids();
    double mean_grad = 0;
    for (size_t slot = 0; divides_ && slot < chosen.size(); ++slot) {
      mean_grad += weights_grad[slot] * keys_[slot] / divisor_;
    }
    const auto score_grad = [&](size_t slot) {
      return (weights_grad[slot] - mean_grad) * options_.scale / divisor_;
    };
    // Through a softmax's total, every logit lowers the chosen scores.
    const bool total_counts = options_.score == Score::Softmax && !total_cancels();
    double total_grad = 0;
    for (size_t slot = 0; total_counts && slot < chosen.size(); ++slot) {
      total_grad -= score_grad(slot) * keys_[slot];
    }
    for (size_t expert = 0; expert < keys_.size(); ++expert) {
      logits_grad[expert] =
          total_counts ? static_cast<float>(total_grad * score(logits[expert])) : 0;
    }
    for (size_t slot = 0; slot < chosen.size(); ++slot) {
      logits_grad[chosen[slot]] = static_cast<float>((score_grad(slot) + total_grad) *
                                                     slope(logits[chosen[slot]], keys_[slot]));
    }
  }

 private:
  [[nodiscard]] bool total_cancels() const {
    return options_.renormalize && options_.renormalize_epsilon == 0;
  }

  void prepare_softmax(const float* logits, bool needs_total) {
    float largest = logits[0];
    bool any_nan = false;
    for (size_t expert = 0; expert < keys_.size(); ++expert) {
      largest = std::max(largest, logits[expert]);
      any_nan |= std::isnan(logits[expert]);
    }
    softmax_shift_ = any_nan ? std::numeric_limits<double>::quiet_NaN() : largest;
    if (!needs_total) return;
    double total = 0;
    for (size_t expert = 0; expert < keys_.size(); ++expert)
      total += std::exp(logits[expert] - softmax_shift_);
    softmax_total_ = total;
  }

  [[nodiscard]] double score(double logit) const {
    if (options_.score == Score::Softmax) return std::exp(logit - softmax_shift_) / softmax_total_;
    if (options_.score == Score::Sigmoid) return 1 / (1 + std::exp(-logit));
    return std::sqrt(std::max(logit, 0.0) + std::log1p(std::exp(-std::abs(logit))));
  }

  /// Of the score, at a logit that has it. A softmax's total counts as fixed.
  [[nodiscard]] double slope(double logit, double score) const {
    if (options_.score == Score::Softmax || score == 0) return score;
    if (options_.score == Score::Sigmoid) return score / (1 + std::exp(logit));
    return 0.5 / score / (1 + std::exp(-logit));
  }

  void offer(Leaders& leaders, Range experts) const {
    for (int64_t expert = experts.begin; expert < experts.end; ++expert)
      leaders.offer(expert, keys_[expert]);
  }

  void choose() {
    best_.clear();
    if (!grouped_) return offer(best_, {0, std::ssize(keys_)});
    const int64_t size = std::ssize(keys_) / options_.groups;
    best_groups_.clear();
    for (int64_t group = 0; group < options_.groups; ++group) {
      best_in_group_.clear();
      offer(best_in_group_, {group * size, (group + 1) * size});
      double key = 0;
      for (const double part : best_in_group_.keys()) key += part;
      best_groups_.offer(group, key);
    }
    std::ranges::copy(best_groups_.ids(), kept_groups_.begin());
    std::sort(kept_groups_.begin(), kept_groups_.end());
    for (const int64_t group : kept_groups_) offer(best_, {group * size, (group + 1) * size});
  }

  const RoutingOptions& options_;
  std::span<const float> logit_bias_;
  std::span<const float> select_bias_;
  bool grouped_;
  std::span<double> keys_;  // once the choice is made, its scores
  std::span<int64_t> kept_groups_;
  Leaders best_;
  Leaders best_groups_;
  Leaders best_in_group_;
  double softmax_shift_ = 0;
  double softmax_total_ = 1;
  bool divides_ = false;
  double divisor_ = 1;
};

/// A router has too few rows for many threads, so its depth is cut too. That changes the sums'
/// bits, so the threads have no say in it.
int64_t depth_parts(const Tensor& router) {
  constexpr int64_t kLeastPartDepth = 512;
  if (!is_float(router.dtype())) return 1;
  int64_t parts = std::max<int64_t>(router.size(1) / kLeastPartDepth, 1);
  while (parts > 1 && router.size(1) % (parts * kDepthUnit) != 0) --parts;
  return parts;
}

/// A matrix of floats as [parts, rows, columns / parts].
Tensor in_depth_parts(const Tensor& matrix, int64_t parts) {
  if (parts == 1) return matrix;
  const int64_t depth = matrix.size(1) / parts;
  const Dims& strides = matrix.byte_strides();
  const int64_t part_stride = depth / (matrix.storage().is_packed() ? kDepthUnit : 1) * strides[1];
  return Indirect::at(Indirect::address_of(matrix),
                      Tensor::view(nullptr, {parts, matrix.size(0), depth}, matrix.dtype(),
                                   {part_stride, strides[0], strides[1]}, {}, {}, matrix.layout()));
}

/// A part can overflow where the whole sum does not. Such logits are taken again in one piece.
void mend_logits(Scratch& scratch, const FloatRows& x, int64_t token, const Tensor& router,
                 const GemmKernel& kernel, std::span<float> logits) {
  if (std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) return;
  Scratch::Frame frame(scratch);
  const int64_t depth = padded(x.cols());
  auto* values = frame.take<float>(depth);
  x.read(token, 0, x.cols(), values);
  std::byte* prepared = frame.take(prepared_bytes(kernel.input, depth));
  kernel.input.prepare(values, depth, prepared);
  const std::byte* const tokens[] = {prepared};
  const Range rows{0, padded(std::ssize(logits))};
  const Sums whole{frame.take<float>(rows.size()), 0};
  multiply(scratch, {Matrix(router), kernel, rows, tokens, whole, nullptr, true});
  std::copy_n(whole.data, logits.size(), logits.begin());
}

/// Calls visit(a router that has routed the token, the token, its logits, a scratch), on many
/// threads.
template <class Visit>
void route_tokens(Plan& plan, const Tensor& x, const Tensor& router, int64_t top_k,
                  const RoutingOptions& given, const Visit& visit) {
  constexpr int64_t kMostValuesPerRound = 8 << 20;
  constexpr int64_t kValuesPerLogit = 16;
  const auto& options = plan.keep<RoutingOptions>(given);
  const int64_t tokens = x.size(0);
  const int64_t experts = router.size(0);
  const int64_t parts = depth_parts(router);
  const FloatRows inputs(x);
  const GemmKernel* kernel = &select_gemm(router.storage(), x.dtype(), plan.arithmetic());
  const int64_t round = ceil_div(kMostValuesPerRound, std::max((3 + parts) * experts, x.size(1)));
  for (int64_t first = 0; first < tokens; first += round) {
    const int64_t count = std::min(round, tokens - first);
    const Plan::Frame frame(plan);
    const Tensor logits = plan.tensor({parts, count, experts}, DType::Float32);
    plan_linear(plan, in_depth_parts(x.slice(0, first, first + count), parts),
                in_depth_parts(router, parts), logits);
    plan.chunks(count, experts * kValuesPerLogit, [=, &options](Range chunk, Scratch& scratch) {
      Scratch::Frame own(scratch);
      TokenRouter token_router(own, experts, top_k, options);
      for (int64_t token = chunk.begin; token < chunk.end; ++token) {
        float* row = logits.data<float>() + token * experts;
        for (int64_t part = 1; part < parts; ++part) {
          std::transform(row, row + experts, row + part * count * experts, row, std::plus());
        }
        if (parts > 1)
          mend_logits(scratch, inputs, first + token, router, *kernel, {row, row + experts});
        token_router.route(row);
        visit(token_router, first + token, row, scratch);
      }
    });
  }
}

void routing_topk(Plan& plan, const Tensor& x, const Tensor& router, int64_t top_k,
                  const RoutingOptions& options, const Tensor& ids, const Tensor& weights) {
  route_tokens(plan, x, router, top_k, options,
               [id_rows = StridedRows(ids), weight_rows = StridedRows(weights)](
                   const TokenRouter& routed, int64_t token, const float* /*logits*/, Scratch&) {
                 routed.write_choice(token, id_rows, weight_rows);
               });
}

void routing_topk_grad(Plan& plan, const Tensor& x, const Tensor& router, const Tensor& out_grad,
                       int64_t top_k, const RoutingOptions& options, bool /*frozen*/,
                       const Tensor& x_grad, const Tensor& router_grad) {
  const int64_t tokens = x.size(0);
  const int64_t experts = router.size(0);
  const Tensor logits_grad = plan.tensor({tokens, experts}, DType::Float32);
  const auto of_token = [=, given = FloatRows(out_grad)](const TokenRouter& routed, int64_t token,
                                                         const float* logits, Scratch& scratch) {
    Scratch::Frame frame(scratch);
    auto* weights_grad = frame.take<float>(padded(top_k));
    given.read(token, 0, top_k, weights_grad);
    routed.write_gradient(logits, weights_grad, logits_grad.data<float>() + token * experts);
  };
  route_tokens(plan, x, router, top_k, options, of_token);
  plan_linear(plan, logits_grad, router, x_grad, /*as_stored=*/true);
  plan_outer_sums(
      plan, tokens,
      [tokens](int64_t) {
        return Range{0, tokens};
      },
      FloatRows(logits_grad), std::identity(), FloatRows(x), std::identity(), router_grad);
}

const RegisterKernel<kernel::MoeRoutingTopk> kRouting({.plan = routing_topk});
const RegisterKernel<kernel::MoeRoutingTopkGrad> kRoutingGrad({.plan = routing_topk_grad});

}  // namespace
}  // namespace moemesh::cpu
