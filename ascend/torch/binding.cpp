// torch.ops.moemesh_npu: the operators on torch_npu's tensors, on its current stream.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "host/calls.h"
#include "op_host/moe_layout.h"
#include "op_plugin/utils/op_api_common_base.h"
#include "torch_npu/csrc/aten/common/from_blob.h"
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

Tensor span_of(const Tensor& stack) { return stack.as_strided({matrices_in(stack).span()}, {1}); }

bool is_fractal(const Tensor& stack) {
  return at_npu::native::get_npu_format(stack) == ACL_FORMAT_FRACTAL_NZ;
}

void require_sizes(const std::string& name, const Tensor& tensor, at::IntArrayRef sizes) {
  TORCH_CHECK_VALUE(tensor.sizes() == sizes, name, " must be ", sizes, "; got ", tensor.sizes());
}

// A view of a tensor in FRACTAL_NZ has the strides and the offset that it would have in ND, while
// the memory is [E, N / 32, K / 16, 16, 32] for int8 [E, K, N]. aclnn gets it as a tensor in ND.
Tensor span_of_fractals(const std::string& name, const Tensor& stack) {
  const Matrices m = matrices_in(stack);
  const int64_t pitch = m.in_stride;
  const Shape stored = at_npu::native::get_npu_storage_sizes(stack);
  const Shape strips = {pitch / kStripColumns, m.in / 16, 16, kStripColumns};
  const bool is_transposed = stack.scalar_type() == at::kChar && m.out_stride == 1 && pitch > 0 &&
                             m.in % kStripColumns == 0 && pitch % kStripColumns == 0 &&
                             stored.size() >= strips.size() &&
                             std::equal(strips.rbegin(), strips.rend(), stored.rbegin());
  const int64_t column = is_transposed ? stack.storage_offset() % (m.in * pitch) : 0;
  TORCH_CHECK_VALUE(is_transposed && column % kStripColumns == 0 && m.out % kStripColumns == 0 &&
                        column + m.out <= pitch &&
                        (m.experts == 1 || m.expert_stride % (m.in * pitch) == 0),
                    name,
                    " in FRACTAL_NZ must be the transpose of int8 [E, in, out], or a run of its "
                    "outputs, all in multiples of 32. Cast other weights to ND");
  return at_npu::native::from_blob(stack.data_ptr<int8_t>() - column + column * m.in,
                                   {(m.experts - 1) * m.expert_stride + m.out * m.in},
                                   stack.options());
}

// What the op takes for one projection.
struct Given {
  std::string name;
  Tensor matrices;
  const Optional &bias, &scale, &row_scales, &group_scales, &zero_points, &order;
};

Tensor float_rows(const std::string& name, const Optional& rows, at::IntArrayRef shape) {
  if (!rows) return {};
  require_sizes(name, *rows, shape.slice(0, 2));
  return floats(rows).view(-1);
}

ProjectionArrays<Tensor> with_bias_and_scale(const Given& given, at::IntArrayRef shape) {
  ProjectionArrays<Tensor> arrays;
  arrays.bias = float_rows(given.name + "_bias", given.bias, shape);
  arrays.scale = floats(given.scale);
  return arrays;
}

ProjectionArrays<Tensor> projection(const Given& given, at::IntArrayRef shape) {
  const Tensor& stack = given.matrices;
  TORCH_CHECK_VALUE(!given.group_scales && !given.zero_points && !given.order, "the groups of ",
                    given.name, " need up_group_scales");
  require_sizes(given.name, stack, shape);
  const Matrices m = matrices_in(stack);
  const bool fractal = is_fractal(stack);
  ProjectionArrays<Tensor> arrays = with_bias_and_scale(given, shape);
  arrays.matrices = fractal ? span_of_fractals(given.name, stack) : span_of(stack);
  arrays.scales = float_rows(given.name + "_row_scales", given.row_scales, shape);
  arrays.strides = {m.expert_stride, fractal ? kFractalStride : m.out_stride,
                    fractal ? kFractalStride : m.in_stride, m.out, m.out};
  return arrays;
}

// The scales or the zero points. Those of a fused tensor's half are read in place.
Tensor by_expert(const std::string& name, const Tensor& items, at::ScalarType dtype,
                 at::IntArrayRef sizes) {
  require_sizes(name, items, sizes);
  TORCH_CHECK_VALUE(items.scalar_type() == dtype && !is_fractal(items) && items[0].is_contiguous(),
                    name, " must be ", dtype, " in the format ND, and contiguous for each expert");
  return span_of(items);
}

ProjectionArrays<Tensor> projection_in_groups(const Given& given, at::IntArrayRef shape,
                                              int64_t group_size) {
  const std::string& name = given.name;
  const Tensor& codes = given.matrices;
  const int64_t experts = shape[0], out = shape[1], in = shape[2];
  const int64_t bits = codes.scalar_type() == at::kChar ? 8 : 4;
  TORCH_CHECK_VALUE(given.group_scales && !given.row_scales, name,
                    " must have group scales and no row scales, as up has");
  TORCH_CHECK_VALUE((bits == 8 || codes.scalar_type() == at::kByte) && !is_fractal(codes), name,
                    " must be int8, or uint8 with two codes in each, in the format ND");
  require_sizes(name, codes, {experts, out, in * bits / 8});
  const Shape groups = {experts, out, (in + group_size - 1) / group_size};
  const Tensor& scales = *given.group_scales;
  const Matrices m = matrices_in(codes);
  ProjectionArrays<Tensor> arrays = with_bias_and_scale(given, shape);
  arrays.matrices = span_of(codes).view(at::kByte);
  arrays.scales = by_expert(name + "_group_scales", scales, at::kHalf, groups);
  arrays.strides = {m.expert_stride, m.out_stride, m.in_stride, scales.stride(0), out};
  arrays.bits = bits;
  arrays.group_size = group_size;
  if (given.order) arrays.order = given.order->to(at::kInt).contiguous();
  if (given.zero_points) {
    arrays.zero_points = by_expert(name + "_zero_points", *given.zero_points, at::kChar, groups);
    TORCH_CHECK_VALUE(experts == 1 || given.zero_points->stride(0) == scales.stride(0), name,
                      "_zero_points must have the strides of its group scales");
  }
  return arrays;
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
                      const Optional& input_weights, Dtype dtype, int64_t group_size,
                      const Optional& gate_group_scales, const Optional& up_group_scales,
                      const Optional& down_group_scales, const Optional& gate_zero_points,
                      const Optional& up_zero_points, const Optional& down_zero_points,
                      const Optional& gate_order, const Optional& up_order,
                      const Optional& down_order, c10::string_view cores) {
  require_dims("x", x, 2);
  require_dims("ids", ids, 2);
  require_dims("up", up, 3);
  const Given gates{"gate",          gate.value_or(Tensor()), gate_bias,        gate_scale,
                    gate_row_scales, gate_group_scales,       gate_zero_points, gate_order};
  const Given ups{"up",           up,      up_bias, up_scale, up_row_scales, up_group_scales,
                  up_zero_points, up_order};
  const Given downs{
      "down",           down,      down_bias, down_scale, down_row_scales, down_group_scales,
      down_zero_points, down_order};
  require_one_device(x, {ids, gate, up, down, input_weights});
  for (const Given* g : {&gates, &ups, &downs}) {
    require_one_device(
        x, {g->bias, g->scale, g->row_scales, g->group_scales, g->zero_points, g->order});
  }
  const c10::DeviceGuard guard(x.device());
  Tensor out = at::empty_symint({x.sym_size(0), ids.sym_size(1), x.sym_size(1)},
                                x.options().dtype(dtype.value_or(x.scalar_type())));
  if (is_only_shape(out)) return out;
  TORCH_CHECK_VALUE(clamp.value_or(1) > 0, "clamp must be above 0");
  TORCH_CHECK_VALUE(gate || !(gate_bias || gate_scale || gate_row_scales || gate_group_scales ||
                              gate_zero_points || gate_order),
                    "a bias or scale of gate needs a gate");

  const int64_t experts = up.size(0), width = up.size(1), hidden = x.size(1);
  TORCH_CHECK_VALUE(is_group_size(group_size), "group_size must be 32, 64 or 128; got ",
                    group_size);
  const auto arrays_of = [&](const Given& given, at::IntArrayRef shape) {
    return up_group_scales ? projection_in_groups(given, shape, group_size)
                           : projection(given, shape);
  };
  FfnCall<Tensor> request{};
  request.x = x.contiguous();
  request.expert_ids = ids.contiguous();
  request.input_weights = floats(input_weights);
  request.up = arrays_of(ups, {experts, width, hidden});
  request.down = arrays_of(downs, {experts, hidden, width});
  request.experts = experts;
  request.width = width;
  request.options = {choice<Activation>("activation", activation,
                                        {"silu", "gelu_tanh", "relu2", "capped_silu", "situ"}),
                     static_cast<float>(alpha), static_cast<float>(clamp.value_or(0)),
                     static_cast<float>(up_offset)};
  request.expert_out = out;
  if (gate) {
    request.gate = arrays_of(gates, {experts, width, hidden});
    TORCH_CHECK_VALUE(
        order_of(matrices_in(*gate), matrices_in(up)) != Order::kInterleaved ||
            (up.is_alias_of(*gate) && up.storage_offset() == gate->storage_offset() + 1),
        "in alternate columns, each of up must follow one of gate");
  }
  if (up_group_scales) {
    const auto chosen = choice<Cores>("cores", cores, {"auto", "cube", "vector"});
    const QuantFfnCall<Tensor> quantised{request, chosen};
    LAUNCH(aclnnMoemeshQuantFfn, quantised.arguments(dtype_code(out)));
  } else {
    LAUNCH(aclnnMoemeshFfn, request.arguments(dtype_code(out)));
  }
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
      "Tensor? input_weights=None, ScalarType? dtype=None, int group_size=32, "
      "Tensor? gate_group_scales=None, Tensor? up_group_scales=None, "
      "Tensor? down_group_scales=None, Tensor? gate_zero_points=None, "
      "Tensor? up_zero_points=None, Tensor? down_zero_points=None, Tensor? gate_order=None, "
      "Tensor? up_order=None, Tensor? down_order=None, str cores='auto') -> Tensor");
  library.def(
      "moe_combine(Tensor expert_out, Tensor ids, Tensor weights, *, Tensor? addend=None, "
      "ScalarType? dtype=None) -> Tensor");
}

TORCH_LIBRARY_IMPL(moemesh_npu, PrivateUse1, library) { implement(library); }
TORCH_LIBRARY_IMPL(moemesh_npu, Meta, library) { implement(library); }

}  // namespace moe_ascend
