// The CPU kernel of moe_routing_topk.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "core/registry.h"
#include "cpu/float_rows.h"
#include "cpu/linear.h"
#include "cpu/tasks.h"
#include "cpu/thread_pool.h"
#include "moemesh/runtime.h"

namespace moemesh::cpu {
namespace {

constexpr double kWorstKey = -std::numeric_limits<double>::infinity();

/// The best few of the candidates offered, best first. Among equals the earlier offer wins.
class Leaders {
 public:
  explicit Leaders(int64_t places) : keys_(places), ids_(places) {}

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

  [[nodiscard]] const std::vector<double>& keys() const { return keys_; }
  [[nodiscard]] const std::vector<int64_t>& ids() const { return ids_; }

 private:
  std::vector<double> keys_;
  std::vector<int64_t> ids_;
  int64_t filled_ = 0;
};

std::vector<float> bias_values(const Tensor& bias) {
  if (!bias.defined()) return {};
  const Tensor values = bias.to(DType::Float32).clone();
  return {values.data<float>(), values.data<float>() + values.numel()};
}

/// Turns one token's logits at a time into its choices. Scores are doubles, so that they neither
/// saturate into false ties nor underflow where the logits still differ.
class TokenRouter {
 public:
  TokenRouter(int64_t experts, int64_t top_k, const RoutingOptions& options)
      : options_(options),
        logit_bias_(bias_values(options.logit_bias)),
        select_bias_(bias_values(options.select_bias)),
        grouped_(options.top_groups < options.groups),
        keys_(experts),
        best_(top_k),
        best_groups_(options.top_groups),
        best_in_group_(
            options.group_score == GroupScore::Top2 && experts / options.groups > 1 ? 2 : 1) {}

  void route(float* logits, int32_t* ids, float* weights) {
    for (size_t expert = 0; expert < logit_bias_.size(); ++expert)
      logits[expert] += logit_bias_[expert];
    // Every score rises with its logit, so only a bias or a sum of scores needs them all.
    const bool ranks_scores =
        !select_bias_.empty() || (grouped_ && options_.group_score == GroupScore::Top2);
    if (options_.score == Score::Softmax) {
      const bool total_cancels = options_.renormalize && options_.renormalize_epsilon == 0;
      prepare_softmax(logits, ranks_scores || !total_cancels);
    }
    for (size_t expert = 0; expert < keys_.size(); ++expert) {
      keys_[expert] = ranks_scores ? score(logits[expert]) : logits[expert];
      if (!select_bias_.empty()) keys_[expert] += select_bias_[expert];
    }
    choose();

    double total = options_.renormalize_epsilon;
    const std::vector<int64_t>& chosen = best_.ids();
    for (size_t slot = 0; slot < chosen.size(); ++slot)
      total += keys_[slot] = score(logits[chosen[slot]]);
    const double divisor = options_.renormalize && total != 0 ? total : 1;
    for (size_t slot = 0; slot < chosen.size(); ++slot) {
      ids[slot] = static_cast<int32_t>(chosen[slot]);
      weights[slot] = static_cast<float>(keys_[slot] / divisor * options_.scale);
    }
  }

 private:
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
    kept_groups_ = best_groups_.ids();
    std::sort(kept_groups_.begin(), kept_groups_.end());
    for (const int64_t group : kept_groups_) offer(best_, {group * size, (group + 1) * size});
  }

  const RoutingOptions& options_;
  std::vector<float> logit_bias_;
  std::vector<float> select_bias_;
  bool grouped_;
  std::vector<double> keys_;
  std::vector<int64_t> kept_groups_;
  Leaders best_;
  Leaders best_groups_;
  Leaders best_in_group_;
  double softmax_shift_ = 0;
  double softmax_total_ = 1;
};

void routing_topk(const Tensor& x, const Tensor& router, int64_t top_k,
                  const RoutingOptions& options, const Tensor& ids, const Tensor& weights) {
  if (ids.numel() == 0) return;
  constexpr int64_t kMostLogits = 2 << 20;
  constexpr int64_t kValuesPerLogit = 16;
  const int64_t tokens = x.size(0);
  const int64_t experts = router.size(0);
  const int64_t round = ceil_div(kMostLogits, experts);
  for (int64_t first = 0; first < tokens; first += round) {
    const int64_t count = std::min(round, tokens - first);
    const Tensor logits = Tensor::empty({count, experts}, DType::Float32);
    linear(x.slice(0, first, first + count), router, logits);
    const Chunks chunks(count, experts * kValuesPerLogit, num_threads());
    parallel_for(chunks.size(), [&](int64_t chunk) {
      TokenRouter token_router(experts, top_k, options);
      for (int64_t token = chunks[chunk].begin; token < chunks[chunk].end; ++token) {
        const int64_t slots = (first + token) * top_k;
        token_router.route(logits.data<float>() + token * experts, ids.data<int32_t>() + slots,
                           weights.data<float>() + slots);
      }
    });
  }
}

const RegisterKernel<kernel::MoeRoutingTopk> kRouting({.backend = Backend::Cpu,
                                                       .run = routing_topk});

}  // namespace
}  // namespace moemesh::cpu
