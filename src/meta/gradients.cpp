// Shape functions of the gradient ops. The forward op's own checks the arguments that both take.
#include "core/check.h"
#include "core/formats.h"
#include "meta/infer.h"
#include "meta/require.h"

namespace moemesh::meta {
namespace {

void require_unquantised(std::string_view name, const Tensor& weight) {
  if (!weight.defined() || is_float(weight.dtype())) return;
  fail("{} must be float32, float16 or bfloat16, since quantised weights have no gradient; got {}",
       name, describe(weight));
}

}  // namespace

Specs moe_routing_topk_grad(const Tensor& x, const Tensor& router, const Tensor& out_grad,
                            int64_t top_k, const RoutingOptions& options, bool frozen) {
  require_out_grad(out_grad, meta::moe_routing_topk(x, router, top_k, options)[1]);
  return {gradient_of(x), gradient_of(router, frozen)};
}

Specs moe_expert_ffn_grad(const Tensor& x, const Tensor& ids, const Tensor& gate, const Tensor& up,
                          const Tensor& down, const Tensor& out_grad, const ExpertOptions& options,
                          bool frozen) {
  require_out_grad(out_grad, meta::moe_expert_ffn(x, ids, gate, up, down, options)[0]);
  return {gradient_of(x), gradient_of(gate, frozen), gradient_of(up, frozen),
          gradient_of(down, frozen)};
}

Specs moe_combine_grad(const Tensor& expert_out, const Tensor& ids, const Tensor& weights,
                       const Tensor& out_grad) {
  require_out_grad(out_grad, meta::moe_combine(expert_out, ids, weights)[0]);
  return {gradient_of(expert_out), gradient_of(weights)};
}

Specs moe_experts_grad(const Tensor& x, const Tensor& ids, const Tensor& weights,
                       const Tensor& gate, const Tensor& up, const Tensor& down,
                       const Tensor& out_grad, const ExpertOptions& options, bool weight_input) {
  require_out_grad(out_grad,
                   meta::moe_experts(x, ids, weights, gate, up, down, options, weight_input)[0]);
  return {gradient_of(x), gradient_of(weights)};
}

Specs moe_experts_weight_grad(const Tensor& x, const Tensor& ids, const Tensor& weights,
                              const Tensor& gate, const Tensor& up, const Tensor& down,
                              const Tensor& out_grad, const ExpertOptions& options,
                              bool weight_input) {
  meta::moe_experts_grad(x, ids, weights, gate, up, down, out_grad, options, weight_input);
  require_unquantised("gate", gate);
  require_unquantised("up", up);
  require_unquantised("down", down);
  return {gradient_of(gate), gradient_of(up), gradient_of(down)};
}

Specs grouped_matmul_grad(const Tensor& x, const Tensor& ids, const Tensor& w,
                          const Tensor& out_grad, bool frozen) {
  require_out_grad(out_grad, meta::grouped_matmul(x, ids, w)[0]);
  return {gradient_of(x), gradient_of(w, frozen)};
}

Specs unary_grad(const Tensor& x, const Tensor& out_grad) {
  require_out_grad(out_grad, unary(x)[0]);
  return {gradient_of(x)};
}

Specs binary_grad(const Tensor& x, const Tensor& y, const Tensor& out_grad) {
  require_out_grad(out_grad, binary(x, y)[0]);
  return {gradient_of(x), gradient_of(y)};
}

Specs swiglu_grad(const Tensor& gate, const Tensor& up, const Tensor& out_grad) {
  require_out_grad(out_grad, meta::swiglu(gate, up)[0]);
  return {gradient_of(gate), gradient_of(up)};
}

Specs softmax_grad(const Tensor& x, const Tensor& out_grad, int64_t axis) {
  require_out_grad(out_grad, meta::softmax(x, axis)[0]);
  return {gradient_of(x)};
}

Specs rms_norm_grad(const Tensor& x, const Tensor& weight, const Tensor& out_grad, float epsilon) {
  require_out_grad(out_grad, meta::rms_norm(x, weight, epsilon)[0]);
  return {gradient_of(x), gradient_of(weight)};
}

Specs topk_grad(const Tensor& x, const Tensor& out_grad, int64_t k, int64_t axis) {
  require_out_grad(out_grad, meta::topk(x, k, axis)[0]);
  return {gradient_of(x)};
}

Specs sum_grad(const Tensor& x, const Tensor& out_grad, const std::vector<int64_t>& axis,
               bool keepdim) {
  require_out_grad(out_grad, meta::sum(x, axis, keepdim)[0]);
  return {gradient_of(x)};
}

Specs transpose_grad(const Tensor& x, const Tensor& out_grad, const std::vector<int64_t>& perm) {
  require_float("x", x);
  require_out_grad(out_grad, meta::transpose(x, perm)[0]);
  return {gradient_of(x)};
}

Specs reshape_grad(const Tensor& x, const Tensor& out_grad, const std::vector<int64_t>& shape) {
  require_float("x", x);
  require_out_grad(out_grad, meta::reshape(x, shape)[0]);
  return {gradient_of(x)};
}

}  // namespace moemesh::meta
