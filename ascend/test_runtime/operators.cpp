// aclnn: tensors, executors, and the functions that the toolkit generates from op_host/.
#include <algorithm>

#include "aclnn/acl_meta.h"
#include "emulator/framework.h"
#include "test_runtime/state.h"

namespace acl_test {
namespace {

using ascend_sim::Argument;
using moe_ascend::Array;
using moe_ascend::Shape;

struct Executor {
  std::string op;
  ascend_sim::PreparedCall call;
  bool repeatable = false;
};

ascend_sim::Soc soc() { return ascend_sim::find_soc("910B1"); }

Argument argument_of(const aclTensor* tensor) {
  return tensor == nullptr ? Array() : object_at<Array>(tensor, "tensor");
}

Argument argument_of(const aclIntArray* list) { return object_at<Shape>(list, "list"); }

template <typename Number>
Argument argument_of(Number value) {
  return value;
}

template <typename... Arguments>
aclnnStatus prepare(const char* op, uint64_t* bytes, aclOpExecutor** executor,
                    Arguments... arguments) {
  return guarded(op, [&] {
    const Executor made{op, ascend_sim::prepare(soc(), op, {argument_of(arguments)...})};
    *bytes = made.call.workspace_bytes;
    *executor = static_cast<aclOpExecutor*>(add_object({"executor", current_card(), made}));
  });
}

void run(ascend_sim::PreparedCall call, void* workspace) {
  for (ascend_sim::TensorArgument& tensor : call.tensors) {
    if (tensor.bytes > 0) tensor.data = resolve(tensor.data, tensor.bytes);
  }
  execute(soc(), call, resolve(workspace, call.workspace_bytes), {});
}

aclnnStatus launch(const char* op, void* workspace, uint64_t bytes, aclOpExecutor* handle,
                   aclrtStream stream) {
  return guarded(op, [&] {
    const Executor executor = object_at<Executor>(handle, "executor");
    if (!executor.repeatable) remove_object<Executor>(handle, "executor");
    require(executor.op == op, "the executor is another operator's");
    require(bytes >= executor.call.workspace_bytes, "the workspace is too small");
    require_aligned(workspace, "the workspace");
    enqueue(stream, [call = executor.call, workspace] { run(call, workspace); });
  });
}

}  // namespace
}  // namespace acl_test

using namespace acl_test;

aclTensor* aclCreateTensor(const int64_t* dims, uint64_t rank, aclDataType type,
                           const int64_t* strides, int64_t offset, aclFormat /*format*/,
                           const int64_t* /*storage_dims*/, uint64_t /*storage_rank*/, void* data) {
  void* handle = nullptr;
  guarded(__func__, [&] {
    const auto& all = moe_ascend::kTypeFacts;
    const auto* facts = std::find_if(std::begin(all), std::end(all),
                                     [type](const auto& one) { return one.code == type; });
    require(facts != std::end(all), "the test runtime lacks this dtype");
    int64_t dense = 1;
    for (uint64_t dim = rank; dim-- > 0; dense *= dims[dim]) {
      require(strides[dim] == dense && offset == 0, "the test runtime takes dense tensors only");
    }
    const Array array{data, static_cast<moe_ascend::Type>(facts - all), {dims, dims + rank}};
    handle = add_object({"tensor", -1, array});
  });
  return static_cast<aclTensor*>(handle);
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
  return guarded(__func__, [&] { remove_object<Array>(tensor, "tensor"); });
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
  void* handle = nullptr;
  guarded(__func__, [&] { handle = add_object({"list", -1, Shape(values, values + count)}); });
  return static_cast<aclIntArray*>(handle);
}

aclnnStatus aclDestroyIntArray(const aclIntArray* list) {
  return guarded(__func__, [&] { remove_object<Shape>(list, "list"); });
}

aclnnStatus aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  return guarded(__func__, [&] { object_at<Executor>(executor, "executor").repeatable = true; });
}

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return guarded(__func__, [&] {
    require(object_at<Executor>(executor, "executor").repeatable, "the executor is not repeatable");
    remove_object<Executor>(executor, "executor");
  });
}

#define UNWRAP(...) __VA_ARGS__
#define OPERATOR(Name, parameters, ...)                                                     \
  ACL_API aclnnStatus aclnn##Name##GetWorkspaceSize(UNWRAP parameters, uint64_t* bytes,     \
                                                    aclOpExecutor** executor) {             \
    return prepare(#Name, bytes, executor, __VA_ARGS__);                                    \
  }                                                                                         \
  ACL_API aclnnStatus aclnn##Name(void* workspace, uint64_t bytes, aclOpExecutor* executor, \
                                  aclrtStream stream) {                                     \
    return launch(#Name, workspace, bytes, executor, stream);                               \
  }

using Tensor = const aclTensor*;

OPERATOR(MoemeshRoute,
         (Tensor x, Tensor w_gate, Tensor logit_bias, Tensor select_bias, int64_t top_k,
          int64_t score, bool renormalize, double scale, double epsilon, bool transpose_gate,
          int64_t groups, int64_t top_groups, int64_t group_score, Tensor ids, Tensor weights),
         x, w_gate, logit_bias, select_bias, top_k, score, renormalize, scale, epsilon,
         transpose_gate, groups, top_groups, group_score, ids, weights)

OPERATOR(MoemeshFfn,
         (Tensor x, Tensor ids, Tensor up, Tensor down, Tensor gate, Tensor input_weights,
          Tensor gate_row_scales, Tensor gate_bias, Tensor gate_scale, Tensor up_row_scales,
          Tensor up_bias, Tensor up_scale, Tensor down_row_scales, Tensor down_bias,
          Tensor down_scale, int64_t experts, int64_t width, const aclIntArray* strides,
          int64_t activation, double alpha, double clamp, double up_offset, int64_t out_dtype,
          Tensor out),
         x, ids, up, down, gate, input_weights, gate_row_scales, gate_bias, gate_scale,
         up_row_scales, up_bias, up_scale, down_row_scales, down_bias, down_scale, experts, width,
         strides, activation, alpha, clamp, up_offset, out_dtype, out)

OPERATOR(MoemeshQuantFfn,
         (Tensor x, Tensor ids, Tensor up, Tensor down, Tensor gate, Tensor input_weights,
          Tensor gate_group_scales, Tensor gate_bias, Tensor gate_scale, Tensor up_group_scales,
          Tensor up_bias, Tensor up_scale, Tensor down_group_scales, Tensor down_bias,
          Tensor down_scale, Tensor gate_zero_points, Tensor gate_order, Tensor up_zero_points,
          Tensor up_order, Tensor down_zero_points, Tensor down_order, int64_t experts,
          int64_t width, const aclIntArray* strides, int64_t activation, double alpha, double clamp,
          double up_offset, int64_t out_dtype, const aclIntArray* bits,
          const aclIntArray* group_sizes, int64_t cores, Tensor out),
         x, ids, up, down, gate, input_weights, gate_group_scales, gate_bias, gate_scale,
         up_group_scales, up_bias, up_scale, down_group_scales, down_bias, down_scale,
         gate_zero_points, gate_order, up_zero_points, up_order, down_zero_points, down_order,
         experts, width, strides, activation, alpha, clamp, up_offset, out_dtype, bits, group_sizes,
         cores, out)

OPERATOR(MoemeshCombine,
         (Tensor terms, Tensor ids, Tensor weights, Tensor addend, int64_t out_dtype, Tensor y),
         terms, ids, weights, addend, out_dtype, y)

OPERATOR(MoemeshMatmul, (Tensor x, Tensor w, bool transpose_w, Tensor y), x, w, transpose_w, y)

OPERATOR(MoeRoutingTopK,
         (Tensor x, Tensor w_gate, int64_t top_k, int64_t score, bool renormalize, double scale,
          double epsilon, bool transpose_gate, int64_t weights_dtype, Tensor ids, Tensor weights),
         x, w_gate, top_k, score, renormalize, scale, epsilon, transpose_gate, weights_dtype, ids,
         weights)

OPERATOR(MoeExpertFfn,
         (Tensor x, Tensor ids, Tensor weights, Tensor expert_weights, bool weight_input,
          int64_t out_dtype, Tensor out),
         x, ids, weights, expert_weights, weight_input, out_dtype, out)

OPERATOR(MoeCombine, (Tensor expert_out, Tensor ids, Tensor weights, int64_t out_dtype, Tensor y),
         expert_out, ids, weights, out_dtype, y)
