// The library's MoE ops, made of the three Ascend operators. A card and the emulator share them.
#include <algorithm>

#include "ascend/devices.h"
#include "ascend/operands.h"
#include "ascend/support.h"
#include "ascend/weight_layout.h"
#include "core/memory.h"
#include "core/registry.h"

namespace moemesh::ascend {
namespace {

using Operators = moe_ascend::Device;
using moe_ascend::Stream;

/// Bounds the scratch memory, and still gives each of 128 experts a full tile of rows.
constexpr int64_t kSlotsPerLaunch = 16384;

Tensor filled(const Shape& shape, float value) {
  return Tensor::view(&value, {}, DType::Float32).broadcast_to(shape).clone();
}

/// An operator takes no empty operand, and an empty sum is zero.
bool finish_if_empty(const Tensor& output, const Tensor& ids, const Tensor& summed) {
  if (output.numel() == 0) return true;
  if (ids.numel() > 0 && summed.numel() > 0) return false;
  overwrite(output, filled(output.shape(), 0));
  return true;
}

/// MoeExpertFfn on some of the tokens at a time.
class FfnLaunches {
 public:
  FfnLaunches(const Tensor& x, Tensor ids, const Tensor& gate, const Tensor& up, const Tensor& down)
      : x_(dense_tokens(x, up.dtype())),
        ids_(std::move(ids)),
        expert_weights_(fused_experts({gate, up, down})) {}

  [[nodiscard]] int64_t tokens_per_launch() const {
    return std::clamp<int64_t>(kSlotsPerLaunch / ids_.size(1), 1, ids_.size(0));
  }

  /// Calls launch(operators, stream, call, rows), where rows(t) is the launch's part of t.
  template <class Launch>
  void for_each(const Tensor& weights, Launch launch) const {
    run_on(x_.device(), [&](Operators& operators, Stream stream) {
      for (int64_t begin = 0; begin < x_.size(0); begin += tokens_per_launch()) {
        const int64_t end = std::min(begin + tokens_per_launch(), x_.size(0));
        const auto rows = [&](const Tensor& all) { return array_of(all.slice(0, begin, end)); };
        launch(
            operators, stream,
            moe_ascend::FfnCall{rows(x_), rows(ids_), rows(weights), array_of(expert_weights_), {}},
            rows);
      }
    });
  }

 private:
  Tensor x_;
  Tensor ids_;
  Tensor expert_weights_;
};

void run_routing(const Tensor& x, const Tensor& router, int64_t top_k,
                 const RoutingOptions& options, const Tensor& ids, const Tensor& weights) {
  if (ids.numel() == 0) return;
  // The transpose of an [H, E] array is used in place too.
  const bool by_column = !router.is_list() && router.swap_dims(0, 1).is_contiguous();
  const Tensor w_gate = dense(by_column ? router.swap_dims(0, 1) : router, router.dtype());
  const Tensor tokens = dense_tokens(x, router.dtype());
  const moe_ascend::RoutingOptions attributes{.top_k = top_k,
                                              .score = options.score == Score::Sigmoid
                                                           ? moe_ascend::Score::kSigmoid
                                                           : moe_ascend::Score::kSoftmax,
                                              .renormalize = options.renormalize,
                                              .scale = options.scale,
                                              .epsilon = options.renormalize_epsilon,
                                              .transpose_gate = !by_column};
  run_on(x.device(), [&](Operators& operators, Stream stream) {
    operators.route(
        {array_of(tokens), array_of(w_gate), array_of(ids), array_of(weights), attributes}, stream);
  });
}

void run_ffn(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
             const Tensor& down, const ExpertOptions& /*options*/, const Tensor& expert_out) {
  const Tensor slots = checked_ids(ids, up.size(0));
  if (finish_if_empty(expert_out, ids, up)) return;
  const bool in_place = expert_out.dtype() == up.dtype() || expert_out.dtype() == DType::Float32;
  const Tensor result =
      in_place ? expert_out : Tensor::empty(expert_out.shape(), DType::Float32, x.device());
  const Tensor unread_weights = Tensor::empty(ids.shape(), DType::Float32, x.device());
  FfnLaunches(x, slots, gate, up, down)
      .for_each(unread_weights,
                [&](Operators& operators, Stream stream, moe_ascend::FfnCall call, auto rows) {
                  call.expert_out = rows(result);
                  operators.expert_ffn(call, stream);
                });
  if (!in_place) overwrite(expert_out, result);
}

void run_combine(const Tensor& expert_out, const Tensor& ids, const Tensor& weights,
                 const Tensor& y) {
  const Tensor slots = checked_ids(ids, INT64_MAX);
  if (finish_if_empty(y, ids, expert_out)) return;
  const Tensor terms = dense(expert_out, y.dtype());
  const Tensor factors = dense(weights, weights.dtype() == y.dtype() ? y.dtype() : DType::Float32);
  run_on(y.device(), [&](Operators& operators, Stream stream) {
    operators.combine({array_of(terms), array_of(slots), array_of(factors), array_of(y)}, stream);
  });
}

void run_experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate,
                 const Tensor& up, const Tensor& down, const ExpertOptions& /*options*/,
                 bool weight_input, const Tensor& y) {
  const Tensor slots = checked_ids(ids, up.size(0));
  if (finish_if_empty(y, ids, up)) return;
  const FfnLaunches launches(x, slots, gate, up, down);
  const Tensor factors = dense(weights, DType::Float32);
  const Tensor output_factors = weight_input ? filled(ids.shape(), 1).to(x.device()) : factors;
  // In float32, since an expert's output may overflow float16 where the weighted sum does not.
  const Tensor terms = Tensor::empty({launches.tokens_per_launch(), ids.size(1), x.size(1)},
                                     DType::Float32, x.device());
  launches.for_each(factors, [&](Operators& operators, Stream stream, moe_ascend::FfnCall call,
                                 auto rows) {
    call.expert_out = array_of(terms.slice(0, 0, call.x.shape[0]));
    call.weight_input = weight_input;
    operators.expert_ffn(call, stream);
    operators.combine({call.expert_out, call.expert_ids, rows(output_factors), rows(y)}, stream);
  });
}

[[maybe_unused]] const bool kKernelsRegistered = [] {
  for (const Backend backend : backends()) {
    const RegisterKernel<kernel::MoeRoutingTopk> routing(
        {.backend = backend, .run = run_routing, .decline = decline_routing});
    const RegisterKernel<kernel::MoeExpertFfn> ffn(
        {.backend = backend, .run = run_ffn, .decline = decline_ffn});
    const RegisterKernel<kernel::MoeCombine> combine(
        {.backend = backend, .run = run_combine, .decline = decline_combine});
    const RegisterKernel<kernel::MoeExperts> experts(
        {.backend = backend, .run = run_experts, .decline = decline_experts});
  }
  return true;
}();

}  // namespace
}  // namespace moemesh::ascend
