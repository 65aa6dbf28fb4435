// The vendor's grouped matmul in plain loops, for the one use that moe_vendor_matmul makes of it.
#include "aclnnop/aclnn_grouped_matmul_v4.h"
#include "host/array.h"
#include "test_runtime/state.h"

namespace acl_test {
namespace {

using moe_ascend::Array;
using moe_ascend::Shape;
using moe_ascend::Type;

struct GroupedCall {
  Array x, w, row_scales, column_scales, ends, y;
};

Array only_tensor_of(const aclTensorList* list) {
  if (list == nullptr) return {};
  return object_at<Array>(object_at<const aclTensor*>(list, "list of tensors"), "tensor");
}

void check_arrays(const GroupedCall& call) {
  const auto is = [](const Array& array, Type type, const Shape& shape) {
    return array.type == type && array.shape == shape;
  };
  require(call.x.shape.size() == 2 && call.w.shape.size() == 3, "x is [M, K], and w [E, K, N]");
  const int64_t rows = call.x.shape[0], experts = call.w.shape[0], columns = call.w.shape[2];
  const bool is_int8 = call.x.type == Type::kInt8;
  require(is(call.w, call.x.type, {experts, call.x.shape[1], columns}) &&
              is(call.ends, Type::kInt64, {experts}) &&
              is(call.y, is_int8 ? Type::kBfloat16 : call.x.type, {rows, columns}),
          "w, the groups or y do not fit x");
  require(is_int8 ? is(call.row_scales, Type::kFloat32, {rows}) &&
                        is(call.column_scales, Type::kBfloat16, {experts, columns})
                  : !call.row_scales.defined() && !call.column_scales.defined(),
          "the scales do not fit x");
}

std::vector<float> numbers_in(const Array& array) {
  if (!array.defined()) return {};
  const size_t size = size_of(array.type);
  const uint8_t* bytes = resolve(array.data, array.bytes());
  std::vector<float> numbers(array.bytes() / size);
  for (size_t i = 0; i < numbers.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, bytes + i * size, size);
    numbers[i] = array.type == Type::kInt8 ? static_cast<float>(static_cast<int8_t>(bits))
                                           : decode(array.type, bits);
  }
  return numbers;
}

void multiply_groups(const GroupedCall& call) {
  const int64_t depth = call.w.shape[1], columns = call.w.shape[2];
  const std::vector<float> x = numbers_in(call.x), w = numbers_in(call.w);
  const std::vector<float> of_rows = numbers_in(call.row_scales);
  const std::vector<float> of_columns = numbers_in(call.column_scales);
  const auto* ends = reinterpret_cast<const int64_t*>(resolve(call.ends.data, call.ends.bytes()));
  auto* y = reinterpret_cast<uint16_t*>(resolve(call.y.data, call.y.bytes()));
  for (int64_t expert = 0, row = 0; expert < call.w.shape[0]; ++expert) {
    require(ends[expert] >= row && ends[expert] <= call.x.shape[0], "the groups' ends are wrong");
    for (; row < ends[expert]; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        float sum = 0;
        for (int64_t d = 0; d < depth; ++d) {
          sum += x[row * depth + d] * w[(expert * depth + d) * columns + column];
        }
        if (!of_rows.empty()) sum *= of_rows[row] * of_columns[expert * columns + column];
        y[row * columns + column] = static_cast<uint16_t>(encode(call.y.type, sum));
      }
    }
  }
}

}  // namespace
}  // namespace acl_test

using namespace acl_test;

aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t count) {
  void* handle = nullptr;
  guarded(__func__, [&] {
    require(count == 1, "the test runtime takes lists of one tensor only");
    handle = add_object({"list of tensors", -1, tensors[0]});
  });
  return static_cast<aclTensorList*>(handle);
}

// A list takes its tensors with it.
aclnnStatus aclDestroyTensorList(const aclTensorList* list) {
  return guarded(__func__, [&] {
    remove_object<Array>(object_at<const aclTensor*>(list, "list of tensors"), "tensor");
    remove_object<const aclTensor*>(list, "list of tensors");
  });
}

aclnnStatus aclnnGroupedMatmulV4GetWorkspaceSize(
    const aclTensorList* x, const aclTensorList* w, const aclTensorList* bias,
    const aclTensorList* column_scales, const aclTensorList* offsets,
    const aclTensorList* weight_scales, const aclTensorList* weight_offsets,
    const aclTensorList* row_scales, const aclTensor* groups, const aclTensorList* activation_input,
    const aclTensorList* activation_scales, const aclTensorList* activation_offsets, int64_t split,
    int64_t grouped_axis, int64_t groups_are_sizes, int64_t activation, aclTensorList* y,
    aclTensorList* before_activation, aclTensorList* y_scales, uint64_t* bytes,
    aclOpExecutor** executor) {
  return guarded(__func__, [&] {
    for (const aclTensorList* unused : std::initializer_list<const aclTensorList*>{
             bias, offsets, weight_scales, weight_offsets, activation_input, activation_scales,
             activation_offsets, before_activation, y_scales}) {
      require(unused == nullptr, "the test runtime lacks this input or output");
    }
    require((split == 2 || split == 3) && grouped_axis == 0 && groups_are_sizes == 0 &&
                activation == GMM_ACT_TYPE_NONE,
            "the test runtime lacks these attributes");
    const GroupedCall call{only_tensor_of(x),
                           only_tensor_of(w),
                           only_tensor_of(row_scales),
                           only_tensor_of(column_scales),
                           object_at<Array>(groups, "tensor"),
                           only_tensor_of(y)};
    check_arrays(call);
    *bytes = 0;
    *executor = static_cast<aclOpExecutor*>(add_object({"executor", current_card(), call}));
  });
}

aclnnStatus aclnnGroupedMatmulV4(void* /*workspace*/, uint64_t /*bytes*/, aclOpExecutor* executor,
                                 aclrtStream stream) {
  return guarded("GroupedMatmulV4", [&] {
    const GroupedCall call = object_at<GroupedCall>(executor, "executor");
    remove_object<GroupedCall>(executor, "executor");
    enqueue(stream, [call] { multiply_groups(call); });
  });
}
