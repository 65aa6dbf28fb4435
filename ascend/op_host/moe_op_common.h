// Glue between the toolkit's operator framework and moe_plan.h.
#pragma once

#include <cstdio>
#include <cstring>
#include <exception>
#include <stdexcept>
#include <vector>

#include "moe_plan.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace moe_ascend {

// The value of a dtype attribute that means "the dtype of the first input".
constexpr int64_t kLikeInput = -1;

constexpr ge::DataType kF16 = ge::DT_FLOAT16, kBf16 = ge::DT_BF16, kF32 = ge::DT_FLOAT,
                       kI8 = ge::DT_INT8, kU8 = ge::DT_UINT8, kI32 = ge::DT_INT32,
                       kI64 = ge::DT_INT64;

// Entry i of every tensor's list of dtypes together make kernel variant i.
using Types = std::vector<ge::DataType>;

inline Types all_of(ge::DataType type, const Types& like) { return Types(like.size(), type); }

// Variants that take either kind of ids come twice: with int32, then with int64.
inline Types twice(Types types) {
  const Types once = types;
  types.insert(types.end(), once.begin(), once.end());
  return types;
}

inline Types either_ids(const Types& doubled) {
  Types types(doubled.size() / 2, kI32);
  types.resize(doubled.size(), kI64);
  return types;
}

inline void describe(ops::OpParamDef& tensor, const Types& types,
                     ops::Option presence = ops::REQUIRED) {
  const std::vector<ge::Format> formats(types.size(), ge::FORMAT_ND);
  tensor.ParamType(presence).DataType(types).Format(formats).UnknownShapeFormat(formats);
}

inline void describe_input(ops::OpParamDef& tensor, const Types& types,
                           ops::Option presence = ops::REQUIRED) {
  describe(tensor, types, presence);
  tensor.AutoContiguous();
}

template <typename T, typename Context>
T attribute(const Context* context, size_t index) {
  const gert::RuntimeAttrs* attributes = context->GetAttrs();
  const T* value = attributes == nullptr ? nullptr : attributes->GetAttrPointer<T>(index);
  if (value == nullptr) throw std::invalid_argument("an attribute is missing");
  return *value;
}

template <typename Enum>
Enum choice(const gert::TilingContext* context, size_t index, const char* name, Enum last) {
  return static_cast<Enum>(
      in_range(name, attribute<int64_t>(context, index), 0, static_cast<int64_t>(last)));
}

inline Element element_of(const gert::CompileTimeTensorDesc* tensor) {
  if (tensor == nullptr) throw std::invalid_argument("a tensor is missing");
  const ge::DataType type = tensor->GetDataType();
  if (type == kI8) return Element::kInt8;
  return type == kF16 ? Element::kFloat16 : type == kBf16 ? Element::kBfloat16 : Element::kFloat32;
}

inline int32_t words_of_id(const gert::CompileTimeTensorDesc* ids) {
  return ids == nullptr ? 0 : ids->GetDataType() == kI64 ? 2 : 1;
}

inline Shape dims_of(const gert::Shape* shape) {
  if (shape == nullptr) throw std::invalid_argument("a tensor is missing");
  Shape dims(shape->GetDimNum());
  for (size_t i = 0; i < dims.size(); ++i) dims[i] = shape->GetDim(i);
  return dims;
}

inline Shape dims_of(const gert::StorageShape* shape) {
  return dims_of(shape == nullptr ? nullptr : &shape->GetStorageShape());
}

// Whether an optional input is given, which must then have this shape. Such inputs come last, so
// that leaving one out moves no required one.
inline bool has_input(const gert::TilingContext* context, size_t index, const char* name,
                      const Shape& expected) {
  const gert::StorageShape* shape = context->GetOptionalInputShape(index);
  if (shape != nullptr) require_shape(name, dims_of(shape), expected);
  return shape != nullptr;
}

// While a graph is compiled a dimension may be unknown (-1), and so may the rank ([-2]).
inline int64_t input_dim(const gert::InferShapeContext* context, size_t input, size_t dim) {
  const Shape dims = dims_of(context->GetInputShape(input));
  return dim < dims.size() && dims[dim] >= 0 ? dims[dim] : -1;
}

inline void set_output_shape(gert::InferShapeContext* context, size_t output, const Shape& dims) {
  gert::Shape* shape = context->GetOutputShape(output);
  if (shape == nullptr) throw std::invalid_argument("an output is missing");
  shape->SetDimNum(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) shape->SetDim(i, dims[i]);
}

inline void set_output_type(gert::InferDataTypeContext* context, size_t output,
                            size_t dtype_attribute) {
  const auto wanted = attribute<int64_t>(context, dtype_attribute);
  context->SetOutputDataType(output, wanted == kLikeInput ? context->GetInputDataType(0)
                                                          : static_cast<ge::DataType>(wanted));
}

inline Platform platform_of(const gert::TilingContext* context) {
  using platform_ascendc::CoreMemType;
  const platform_ascendc::PlatformAscendC info(context->GetPlatformInfo());
  Platform platform = Platform();
  platform.cube_cores = static_cast<int32_t>(info.GetCoreNumAic());
  platform.vector_cores = static_cast<int32_t>(info.GetCoreNumAiv());
  info.GetCoreMemSize(CoreMemType::UB, platform.ub);
  info.GetCoreMemSize(CoreMemType::L1, platform.l1);
  info.GetCoreMemSize(CoreMemType::L0_A, platform.l0a);
  info.GetCoreMemSize(CoreMemType::L0_B, platform.l0b);
  info.GetCoreMemSize(CoreMemType::L0_C, platform.l0c);
  return platform;
}

template <typename TilingData>
void submit(gert::TilingContext* context, const Plan<TilingData>& plan) {
  gert::TilingData* raw = context->GetRawTilingData();
  size_t* workspace = context->GetWorkspaceSizes(1);
  if (raw == nullptr || workspace == nullptr || raw->GetCapacity() < sizeof(TilingData)) {
    throw std::runtime_error("the framework left no room for the tiling data");
  }
  std::memcpy(raw->GetData(), &plan.tiling, sizeof(TilingData));
  raw->SetDataSize(sizeof(TilingData));
  const platform_ascendc::PlatformAscendC info(context->GetPlatformInfo());
  workspace[0] = info.GetLibApiWorkSpaceSize() + plan.workspace_bytes;
  context->SetBlockDim(plan.block_dim);
  context->SetTilingKey(0);
}

// The framework takes a status; no exception may reach it.
template <typename Context, void (*step)(Context*)>
ge::graphStatus guarded(Context* context) {
  try {
    step(context);
    return ge::GRAPH_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "moemesh: %s: %s\n", context->GetNodeType(), error.what());
    return ge::GRAPH_FAILED;
  }
}

template <void (*infer_shapes)(gert::InferShapeContext*),
          void (*infer_types)(gert::InferDataTypeContext*), void (*tile)(gert::TilingContext*)>
void set_steps(ops::OpDef& op) {
  op.SetInferShape(guarded<gert::InferShapeContext, infer_shapes>);
  op.SetInferDataType(guarded<gert::InferDataTypeContext, infer_types>);
  op.AICore().SetTiling(guarded<gert::TilingContext, tile>);
  op.AICore().AddConfig("ascend910b");
  op.AICore().AddConfig("ascend910_93");  // Atlas A3, whose cores are the same
}

}  // namespace moe_ascend
