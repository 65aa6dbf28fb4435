// The library's ops, made of the Ascend operators. A card and the emulator share them.
#include "ascend/kernels.h"

#include <algorithm>
#include <cmath>

#include "ascend/group_weights.h"
#include "ascend/operands.h"
#include "ascend/support.h"
#include "ascend/weight_layout.h"
#include "core/formats.h"
#include "core/memory.h"
#include "core/registry.h"
#include "moemesh/runtime.h"

namespace moemesh::ascend {
namespace {

using moe_ascend::Array;
using moe_ascend::CombineCall;

/// Bounds the scratch memory, and still gives each of 128 experts a full tile of rows.
constexpr int64_t kSlotsPerLaunch = 16384;

/// The operators number their choices as the library does.
template <class To, class From>
constexpr To same_choice(From choice) {
  return static_cast<To>(choice);
}
static_assert(same_choice<Score>(moe_ascend::Score::kSqrtSoftplus) == Score::SqrtSoftplus);
static_assert(same_choice<GroupScore>(moe_ascend::GroupScore::kMax) == GroupScore::Max);
static_assert(same_choice<Activation>(moe_ascend::Activation::kSitu) == Activation::Situ);

/// An operator takes no empty operand, and an empty sum is zero.
bool finish_if_empty(const Tensor& output, const Tensor& ids, const Tensor& summed) {
  if (output.numel() == 0) return true;
  if (ids.numel() > 0 && summed.numel() > 0) return false;
  overwrite(output, Tensor::zeros(output.shape(), output.dtype()));
  return true;
}

/// The FFN on some of the tokens at a time.
class FfnLaunches {
 public:
  FfnLaunches(Queue& queue, const Tensor& x, const Tensor& ids, const ExpertWeights& experts,
              const ExpertOptions& options)
      : queue_(queue),
        x_(is_float(experts.up.dtype()) ? dense_tokens(queue, x, experts.up.dtype())
                                        : dense(queue, x, x.dtype())),
        ids_(dense(queue, ids, ids.dtype())) {
    const auto [gate, up, down] = readable_in_place(queue, experts);
    const auto arrays_of = have_groups(experts) ? projection_in_groups : projection;
    call_.gate = arrays_of(queue, gate, options.gate_bias, options.gate_scale);
    call_.up = arrays_of(queue, up, options.up_bias, options.up_scale);
    call_.down = arrays_of(queue, down, options.down_bias, options.down_scale);
    call_.experts = up.size(0);
    call_.width = up.size(1);
    call_.options = {same_choice<moe_ascend::Activation>(options.activation), options.alpha,
                     std::isfinite(options.clamp.value_or(0)) ? options.clamp.value_or(0) : 0,
                     options.up_offset};
  }

  [[nodiscard]] DType token_dtype() const { return x_.dtype(); }
  [[nodiscard]] int64_t tokens_per_launch() const {
    return std::clamp<int64_t>(kSlotsPerLaunch / ids_.size(1), 1, ids_.size(0));
  }

  /// Moves on to the next tokens, if there are any.
  bool advance() {
    begin_ = end_;
    end_ = std::min(begin_ + tokens_per_launch(), x_.size(0));
    return begin_ < end_;
  }

  [[nodiscard]] int64_t tokens() const { return end_ - begin_; }
  [[nodiscard]] Array ids() const { return rows(ids_); }
  [[nodiscard]] Array rows(const Tensor& all) const {
    return all.defined() ? array_of(all.slice(0, begin_, end_)) : Array();
  }

  void launch(const Array& input_weights, const Array& expert_out) {
    call_.x = rows(x_);
    call_.expert_ids = ids();
    call_.input_weights = input_weights;
    call_.expert_out = expert_out;
    if (call_.up.bits == 0) return queue_.launch(call_);
    // The two kinds of core add in different orders.
    using moe_ascend::Cores;
    queue_.launch(
        moe_ascend::QuantFfnCall<>{call_, batch_invariant() ? Cores::kCube : Cores::kByTokens});
  }

 private:
  Queue& queue_;
  Tensor x_;
  Tensor ids_;
  moe_ascend::FfnCall<> call_{};
  int64_t begin_ = 0;
  int64_t end_ = 0;
};

void run_routing(const Tensor& x, const Tensor& router, int64_t top_k,
                 const RoutingOptions& options, const Tensor& ids, const Tensor& weights) {
  if (ids.numel() == 0) return;
  run_on(x.device(), [&](Queue& queue) {
    const auto [w_gate, by_row] = dense_either_way(queue, router);
    queue.launch(moe_ascend::RouteCall<>{
        array_of(dense_tokens(queue, x, router.dtype())),
        w_gate,
        array_of(dense(queue, options.logit_bias, DType::Float32)),
        array_of(dense(queue, options.select_bias, DType::Float32)),
        {.top_k = top_k,
         .score = same_choice<moe_ascend::Score>(options.score),
         .renormalize = options.renormalize,
         .scale = options.scale,
         .epsilon = options.renormalize_epsilon,
         .transpose_gate = by_row,
         .groups = options.groups,
         .top_groups = options.top_groups,
         .group_score = same_choice<moe_ascend::GroupScore>(options.group_score)},
        array_of(ids),
        array_of(weights)});
  });
}

void run_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
             const Tensor& down, const ExpertOptions& options, const Tensor& expert_out) {
  check_ids(ids, up.size(0));
  if (finish_if_empty(expert_out, ids, up)) return;
  run_on(x.device(), [&](Queue& queue) {
    FfnLaunches launches(queue, x, ids, {gate, up, down}, options);
    const DType wanted = expert_out.dtype();
    const bool in_place = wanted == launches.token_dtype() || wanted == DType::Float32;
    const Tensor result = in_place ? expert_out : queue.scratch(expert_out.shape(), DType::Float32);
    while (launches.advance()) launches.launch({}, launches.rows(result));
    if (!in_place) convert(queue, expert_out, result);
  });
}

void run_combine(const Tensor& expert_out, const Tensor& ids, const Tensor& weights,
                 const Tensor& y) {
  check_ids(ids, INT64_MAX);
  if (finish_if_empty(y, ids, expert_out)) return;
  run_on(y.device(), [&](Queue& queue) {
    queue.launch(CombineCall<>{array_of(dense(queue, expert_out, expert_out.dtype())),
                               array_of(dense(queue, ids, ids.dtype())),
                               array_of(dense(queue, weights, DType::Float32)),
                               {},
                               array_of(y)});
  });
}

void run_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate,
                 const Tensor& up, const Tensor& down, const ExpertOptions& options,
                 bool weight_input, const Tensor& y) {
  check_ids(ids, up.size(0));
  if (finish_if_empty(y, ids, up)) return;
  run_on(x.device(), [&](Queue& queue) {
    FfnLaunches launches(queue, x, ids, {gate, up, down}, options);
    const Tensor factors = dense(queue, weights, DType::Float32);
    // In float32, since an expert's output may overflow float16 where the weighted sum does not.
    const Tensor room =
        queue.scratch({launches.tokens_per_launch(), ids.size(1), x.size(1)}, DType::Float32);
    while (launches.advance()) {
      const Array terms = array_of(room.slice(0, 0, launches.tokens()));
      const Array own = launches.rows(factors);
      launches.launch(weight_input ? own : Array(), terms);
      queue.launch(
          CombineCall<>{terms, launches.ids(), weight_input ? Array() : own, {}, launches.rows(y)});
    }
  });
}

void run_matmul(const Tensor& x, const Tensor& y, bool /*transpose_x*/, bool transpose_y,
                const Tensor& out) {
  if (out.numel() == 0) return;
  run_on(x.device(), [&](Queue& queue) {
    const auto [w, as_given] = dense_either_way(queue, y);
    const bool in_place = out.dtype() == DType::Float32;
    const Tensor sums = in_place ? out : queue.scratch(out.shape(), DType::Float32);
    queue.launch(moe_ascend::MatmulCall{array_of(dense_tokens(queue, x, y.dtype())), w,
                                        as_given == transpose_y, array_of(sums)});
    if (!in_place) convert(queue, out, sums);
  });
}

void run_add(const Tensor& x, const Tensor& y, const Tensor& out) {
  if (out.numel() == 0) return;
  run_on(out.device(), [&](Queue& queue) {
    const DType dtype = x.dtype() == y.dtype() ? x.dtype() : DType::Float32;
    convert(queue, out, dense(queue, x, dtype), dense(queue, y, dtype));
  });
}

template <class Type>
void register_op(Backend backend, typename Type::Run run, typename Type::Decline decline) {
  const RegisterKernel<Type> registration({.backend = backend, .run = run, .decline = decline});
}

}  // namespace

void register_ops(Backend backend) {
  register_op<kernel::MoeRoutingTopk>(backend, run_routing, decline_routing);
  register_op<kernel::MoeExpertFfn>(backend, run_ffn, decline_ffn);
  register_op<kernel::MoeCombine>(backend, run_combine, decline_combine);
  register_op<kernel::MoeExperts>(backend, run_experts, decline_experts);
  register_op<kernel::Matmul>(backend, run_matmul, decline_matmul);
  register_op<kernel::Add>(backend, run_add, decline_add);
}

}  // namespace moemesh::ascend
