// A router, from its product to the chosen experts' weights.
#include <algorithm>

#include "matchers.h"

namespace moemesh::llama {
namespace {

/// Reads it backwards. Each step takes the nodes that it recognises, and returns their input.
class Router {
 public:
  std::optional<Step> match(const Tensor& last, const Uses& uses) {
    const Tensor* node = &last;
    if (is(node, Op::Scale)) {
      options_.scale = node->real(0);
      node = take(node);
    }
    const Tensor* divisor = is(node, Op::Div) ? node->src[1] : nullptr;
    const bool has_late_softmax = is_softmax(node);
    const Tensor* rows = node;
    if (divisor != nullptr || has_late_softmax) node = take(node);
    if (!is(node, Op::GetRows) || !std::isfinite(options_.scale)) return std::nullopt;
    const Tensor* ids = node->src[1];
    const int64_t top_k = ids->ne[0];
    const int64_t tokens = ids->ne[1];
    const Tensor* ranking = ids->view_src;
    if (!is(ranking, Op::Argsort) || !is_floats(node, 1, top_k, tokens) ||
        (rows != node && !is_floats(rows, top_k, tokens, 1)) ||
        !has_only_its_best_read(*ranking, *ids, uses) ||
        !is_floats(node->src[0], 1, ranking->ne[0], tokens) ||
        !is_floats(ranking->src[0], ranking->ne[0], tokens, 1)) {
      return std::nullopt;
    }
    const Tensor* scores = take(node);
    if (scores == nullptr || ranked_scores(best_groups(*ranking->src[0], top_k), scores) != scores)
      return std::nullopt;
    const Tensor* product = logits_of(scores, has_late_softmax);
    if (product == nullptr || !is_floats(product, ranking->ne[0], tokens, 1)) return std::nullopt;
    if (divisor != nullptr && !is_plain_sum(*divisor, *node, *ranking)) return std::nullopt;
    options_.renormalize = divisor != nullptr || has_late_softmax ? 1 : 0;
    std::erase(taken_, &last);
    return Step{.results = {&last, ranking},
                .translate = std::bind_front(&Router::translate, *this, product, ids, &last),
                .skipped = taken_,
                .weights = {product->src[0]}};
  }

 private:
  static bool is_softmax(const Tensor* node) { return is(node, Op::Softmax) && node->real(0) == 1; }

  static bool views_the_best(const Tensor& ranking, const Tensor& ids) {
    constexpr int32_t kDescending = 1;
    return ranking.params[0] == kDescending && ids.view_offs == 0 && ids.nb == ranking.nb;
  }

  static bool has_only_its_best_read(const Tensor& ranking, const Tensor& ids, const Uses& uses) {
    return views_the_best(ranking, ids) &&
           std::ranges::all_of(uses.of(ranking),
                               [&](const Uses::Use& use) { return use.source == &ids; });
  }

  static bool adds_bias(const Tensor* node) {
    return is(node, Op::Add) && is_floats(node->src[1], node->ne[0], 1, 1);
  }

  const Tensor* take(const Tensor* node) {
    taken_.push_back(node);
    return whole_of(node->src[0]);
  }

  /// The first places of a descending ARGSORT. Returns what that ranks.
  const Tensor* best_of(const Tensor* ids) {
    const Tensor* ranking = ids->view_src;
    if (!is(ranking, Op::Argsort) || !views_the_best(*ranking, *ids)) return nullptr;
    taken_.push_back(ranking);
    return ranking->src[0];
  }

  /// DeepSeek-V3 keeps the groups whose two best scores have the largest sums. The scores of the
  /// others are minus infinity.
  const Tensor* best_groups(const Tensor& ranked, int64_t top_k) {
    const Tensor* fill = whole_of(&ranked);
    if (!is(fill, Op::Fill)) return fill;
    const Tensor* masked = ranked.src[0];
    if (!is(masked, Op::SetRows) || fill->real(0) != -INFINITY || !is(masked->src[0], Op::GetRows))
      return nullptr;
    const Tensor* groups = take(fill) != nullptr ? fill->src[0] : nullptr;
    const Tensor* kept = masked->src[1];
    const auto [size, count, tokens, ones] = fill->ne;
    taken_.insert(taken_.end(), {masked, masked->src[0]});
    if (groups == nullptr || masked->src[0]->src[0] != groups || masked->src[0]->src[1] != kept ||
        size * count != ranked.ne[0] || kept->ne[0] * size < top_k) {
      return nullptr;
    }
    const Tensor* sums = best_of(kept);
    if (sums == nullptr || !is_floats(sums, count, tokens, 1) || !is(whole_of(sums), Op::SumRows))
      return nullptr;
    const Tensor* pairs = take(whole_of(sums));
    if (!is(pairs, Op::GetRows) || pairs->ne != std::array<int64_t, 4>{1, 2, count, tokens} ||
        whole_of(sums)->src[0]->ne[0] != 2 || pairs->src[0]->ne[1] != size ||
        take(pairs) != whole_of(groups) || best_of(pairs->src[1]) != groups) {
      return nullptr;
    }
    options_.groups = count;
    options_.top_groups = kept->ne[0];
    options_.group_score = MOEMESH_GROUP_SCORE_TOP2;
    return whole_of(groups);
  }

  const Tensor* ranked_scores(const Tensor* ranked, const Tensor* scores) {
    if (ranked == scores || !adds_bias(ranked)) return ranked;
    select_bias_ = ranked->src[1];
    return take(ranked);
  }

  /// Returns their product.
  const Tensor* logits_of(const Tensor* node, bool are_logits) {
    if (are_logits ? select_bias_ != nullptr || options_.groups > 1
                   : !is_softmax(node) && !is(node, Op::Sigmoid))
      return nullptr;
    const auto shape = node->ne;
    if (!are_logits) {
      options_.score = is(node, Op::Sigmoid) ? MOEMESH_SCORE_SIGMOID : MOEMESH_SCORE_SOFTMAX;
      node = take(node);
    }
    if (adds_bias(node) && node->ne == shape) {
      logit_bias_ = node->src[1];
      node = take(node);
    }
    if (!is(node, Op::MulMat) || !is_reachable_product(*node) || node->ne != shape) return nullptr;
    take(node);
    return node;
  }

  /// llama.cpp keeps the sum above a floor. A softmax's best scores cannot fall that low.
  bool is_plain_sum(const Tensor& divisor, const Tensor& chosen, const Tensor& ranking) {
    const double least_sum = static_cast<double>(chosen.ne[1]) / static_cast<double>(ranking.ne[0]);
    if (!is(&divisor, Op::Clamp) || options_.score != MOEMESH_SCORE_SOFTMAX ||
        select_bias_ != nullptr || options_.groups > 1 ||
        !(divisor.real(0) < least_sum / 2 && divisor.real(1) > 2)) {
      return false;
    }
    const Tensor* sum = take(&divisor);
    return is(sum, Op::SumRows) && is_floats(sum->src[0], chosen.ne[1], chosen.ne[2], 1) &&
           take(sum) == &chosen;
  }

  void translate(const Tensor* product, const Tensor* ids, const Tensor* weights,
                 Calls& calls) const {
    auto options = options_;
    if (logit_bias_ != nullptr) options.logit_bias = calls.array(*logit_bias_, {0});
    if (select_bias_ != nullptr) options.select_bias = calls.array(*select_bias_, {0});
    const Calls::Array x = calls.array(*product->src[1], {1, 0});
    const moemesh_weights* router = calls.weights(*product->src[0], 0, product->ne[0]);
    const std::array results = {
        calls.array(*ids, {1, 0}),
        calls.array(*weights, array_at(*weights, 0, {ids->ne[1], ids->ne[0]}))};
    calls.call(MOEMESH_OP(moe_routing_topk), options, results, x, router, ids->ne[0]);
  }

  moemesh_moe_routing_topk_options options_ = moemesh_moe_routing_topk_options_default();
  const Tensor* logit_bias_ = nullptr;
  const Tensor* select_bias_ = nullptr;
  std::vector<const Tensor*> taken_;
};

}  // namespace

std::optional<Step> fuse_routing(const Tensor& node, const Uses& uses) {
  return Router().match(node, uses);
}

}  // namespace moemesh::llama
