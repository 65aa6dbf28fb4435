// torch.ops.moemesh_npu: the operators on torch_npu's tensors, on its current stream.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "host/calls.h"
#include "op_host/moe_layout.h"
#include "op_plugin/utils/op_api_common_base.h"
#include "torch_npu/csrc/core/npu/NPUFormat.h"

namespace moe_ascend {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Dtype = std::optional<at::ScalarType>;

template <typename Choice>
Choice choice(const char* argument, c10::string_view name, std::vector<c10::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  TORCH_CHECK_VALUE(found != names.end(), argument, " must be one of ", c10::Join(", ", names),
                    "; got ", name);
  return static_cast<Choice>(found - names.begin());
}

void require_dims(const char* name, const Tensor& tensor, int64_t count) {
  TORCH_CHECK_VALUE(tensor.dim() == count, name, " must have ", count, " dimensions; got ",
                    tensor.sym_sizes());
}

// aclnn would take any other address for one of this card's.
void require_one_device(const Tensor& first, std::initializer_list<Optional> others) {
  for (const Optional& other : others) {
    TORCH_CHECK_VALUE(!other || other->device() == first.device(), "all tensors must be on ",
                      first.device(), "; got one on ", other->device());
  }
}

int64_t dtype_code(const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return code_of(dtype == at::kHalf       ? Type::kFloat16
                 : dtype == at::kBFloat16 ? Type::kBfloat16
                                          : Type::kFloat32);
}

Tensor floats(const Optional& tensor) {
  return tensor ? tensor->to(at::kFloat).contiguous() : Tensor();
}

Matrices matrices_in(const Tensor& stack) {
  return {stack.size(0),   stack.size(1),   stack.size(2),
          stack.stride(0), stack.stride(1), stack.stride(2)};
}

ProjectionArrays<Tensor> projection(const char* name, const Tensor& stack, at::IntArrayRef shape,
                                    const Optional& row_scales, const Optional& bias,
                                    const Optional& scale) {
  TORCH_CHECK_VALUE(stack.sizes() == shape, name, " must be ", shape, "; got ", stack.sizes());
  TORCH_CHECK_VALUE(at_npu::native::get_npu_format(stack) != ACL_FORMAT_FRACTAL_NZ, name,
                    " must be in the format ND, not FRACTAL_NZ");
  const auto rows = [&](const Optional& vectors, const char* suffix) {
    if (!vectors) return Tensor();
    TORCH_CHECK_VALUE(vectors->sizes() == shape.slice(0, 2), name, suffix, " must be ",
                      shape.slice(0, 2), "; got ", vectors->sizes());
    return floats(vectors).view(-1);
  };
  const Matrices m = matrices_in(stack);
  return {stack.as_strided({m.span()}, {1}),
          rows(row_scales, "_row_scales"),
          rows(bias, "_bias"),
          floats(scale),
          {m.expert_stride, m.out_stride, m.in_stride, m.out, m.out}};
}

at::IntArrayRef for_aclnn(const Shape& list) { return list; }

template <typename Other>
const Other& for_aclnn(const Other& value) {
  return value;
}

// Plain EXEC_NPU_CMD compiles too, but needs symbols that libtorch_npu does not export.
#define LAUNCH(function, arguments)                                                          \
  std::apply(                                                                                \
      [](const auto&... given) {                                                             \
        [](const auto&... all) { EXEC_NPU_CMD_EXT(function, all...); }(for_aclnn(given)...); \
      },                                                                                     \
      arguments)

// Each of these three is also its op's shape function, on the meta device.
bool is_only_shape(const Tensor& result) { return result.is_meta() || result.numel() == 0; }

std::tuple<Tensor, Tensor> moe_routing_topk(const Tensor& x, const Tensor& router, int64_t top_k,
                                            c10::string_view score, bool renormalize, double scale,
                                            double epsilon, const Optional& logit_bias,
                                            const Optional& select_bias, int64_t groups,
                                            int64_t top_groups, c10::string_view group_score) {
  require_dims("x", x, 2);
  require_dims("router", router, 2);
  require_one_device(x, {router, logit_bias, select_bias});
  const c10::DeviceGuard guard(x.device());
  const Tensor ids = at::empty_symint({x.sym_size(0), top_k}, x.options().dtype(at::kInt));
  const Tensor weights = at::empty_symint(ids.sym_sizes(), x.options().dtype(at::kFloat));
  if (is_only_shape(ids)) return {ids, weights};
  const bool by_row = !router.t().is_contiguous();
  const RoutingOptions options{
      top_k,
      choice<Score>("score", score, {"softmax", "sigmoid", "sqrt_softplus"}),
      renormalize,
      static_cast<float>(scale),
      static_cast<float>(epsilon),
      by_row,
      groups,
      top_groups,
      choice<GroupScore>("group_score", group_score, {"top2", "max"})};
  const RouteCall<Tensor> request{x.contiguous(),
                                  by_row ? router.contiguous() : router.t(),
                                  floats(logit_bias),
                                  floats(select_bias),
                                  options,
                                  ids,
                                  weights};
  LAUNCH(aclnnMoemeshRoute, request.arguments());
  return {ids, weights};
}

Tensor moe_expert_ffn(const Tensor& x, const Tensor& ids, const Optional& gate, const Tensor& up,
                      const Tensor& down, c10::string_view activation, double alpha,
                      std::optional<double> clamp, double up_offset, const Optional& gate_bias,
                      const Optional& up_bias, const Optional& down_bias,
                      const Optional& gate_scale, const Optional& up_scale,
                      const Optional& down_scale, const Optional& gate_row_scales,
                      const Optional& up_row_scales, const Optional& down_row_scales,
                      const Optional& input_weights, Dtype dtype) {
  require_dims("x", x, 2);
  require_dims("ids", ids, 2);
  require_dims("up", up, 3);
  require_one_device(
      x, {ids, gate, up, down, gate_bias, up_bias, down_bias, gate_scale, up_scale, down_scale,
          gate_row_scales, up_row_scales, down_row_scales, input_weights});
  const c10::DeviceGuard guard(x.device());
  Tensor out = at::empty_symint({x.sym_size(0), ids.sym_size(1), x.sym_size(1)},
                                x.options().dtype(dtype.value_or(x.scalar_type())));
  if (is_only_shape(out)) return out;
  TORCH_CHECK_VALUE(clamp.value_or(1) > 0, "clamp must be above 0");
  TORCH_CHECK_VALUE(gate || !(gate_bias || gate_scale || gate_row_scales),
                    "a bias or scale of gate needs a gate");

  const int64_t experts = up.size(0), width = up.size(1), hidden = x.size(1);
  FfnCall<Tensor> request{
      x.contiguous(),
      ids.contiguous(),
      floats(input_weights),
      {},
      projection("up", up, {experts, width, hidden}, up_row_scales, up_bias, up_scale),
      projection("down", down, {experts, hidden, width}, down_row_scales, down_bias, down_scale),
      experts,
      width,
      {choice<Activation>("activation", activation,
                          {"silu", "gelu_tanh", "relu2", "capped_silu", "situ"}),
       static_cast<float>(alpha), static_cast<float>(clamp.value_or(0)),
       static_cast<float>(up_offset)},
      out};
  if (gate) {
    request.gate = projection("gate", *gate, up.sizes(), gate_row_scales, gate_bias, gate_scale);
    TORCH_CHECK_VALUE(
        order_of(matrices_in(*gate), matrices_in(up)) != Order::kInterleaved ||
            (up.is_alias_of(*gate) && up.storage_offset() == gate->storage_offset() + 1),
        "in alternate columns, each of up must follow one of gate");
  }
  LAUNCH(aclnnMoemeshFfn, request.arguments(dtype_code(out)));
  return out;
}

Tensor moe_combine(const Tensor& expert_out, const Tensor& ids, const Tensor& weights,
                   const Optional& addend, Dtype dtype) {
  require_dims("expert_out", expert_out, 3);
  require_one_device(expert_out, {ids, weights, addend});
  const c10::DeviceGuard guard(expert_out.device());
  const at::ScalarType own = expert_out.scalar_type();
  Tensor y = at::empty_symint({expert_out.sym_size(0), expert_out.sym_size(2)},
                              expert_out.options().dtype(dtype.value_or(own)));
  if (is_only_shape(y)) return y;
  const CombineCall<Tensor> request{expert_out.contiguous(), ids.contiguous(), floats(weights),
                                    addend ? addend->to(own).contiguous() : Tensor(), y};
  LAUNCH(aclnnMoemeshCombine, request.arguments(dtype_code(y)));
  return y;
}

void implement(torch::Library& library) {
  library.impl("moe_routing_topk", moe_routing_topk);
  library.impl("moe_expert_ffn", moe_expert_ffn);
  library.impl("moe_combine", moe_combine);
}

}  // namespace

TORCH_LIBRARY(moemesh_npu, library) {
  library.def(
      "moe_routing_topk(Tensor x, Tensor router, int top_k, *, str score='softmax', "
      "bool renormalize=True, float scale=1.0, float renormalize_epsilon=0.0, "
      "Tensor? logit_bias=None, Tensor? select_bias=None, int groups=1, int top_groups=1, "
      "str group_score='top2') -> (Tensor, Tensor)");
  library.def(
      "moe_expert_ffn(Tensor x, Tensor ids, Tensor? gate, Tensor up, Tensor down, *, "
      "str activation='silu', float alpha=1.0, float? clamp=None, float up_offset=0.0, "
      "Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, "
      "Tensor? gate_scale=None, Tensor? up_scale=None, Tensor? down_scale=None, "
      "Tensor? gate_row_scales=None, Tensor? up_row_scales=None, Tensor? down_row_scales=None, "
      "Tensor? input_weights=None, ScalarType? dtype=None) -> Tensor");
  library.def(
      "moe_combine(Tensor expert_out, Tensor ids, Tensor weights, *, Tensor? addend=None, "
      "ScalarType? dtype=None) -> Tensor");
}

TORCH_LIBRARY_IMPL(moemesh_npu, PrivateUse1, library) { implement(library); }
TORCH_LIBRARY_IMPL(moemesh_npu, Meta, library) { implement(library); }

}  // namespace moe_ascend
