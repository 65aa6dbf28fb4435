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

// Entry i of every tensor's list of dtypes together make kernel variant i.
inline void describe(ops::OpParamDef& tensor, const std::vector<ge::DataType>& types) {
  const std::vector<ge::Format> formats(types.size(), ge::FORMAT_ND);
  tensor.ParamType(ops::REQUIRED).DataType(types).Format(formats).UnknownShapeFormat(formats);
}

inline void describe_input(ops::OpParamDef& tensor, const std::vector<ge::DataType>& types) {
  describe(tensor, types);
  tensor.AutoContiguous();
}

template <typename T, typename Context>
T attribute(const Context* context, size_t index) {
  const gert::RuntimeAttrs* attributes = context->GetAttrs();
  const T* value = attributes == nullptr ? nullptr : attributes->GetAttrPointer<T>(index);
  if (value == nullptr) throw std::invalid_argument("an attribute is missing");
  return *value;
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
    std::fprintf(stderr, "moemesh: %s\n", error.what());
    return ge::GRAPH_FAILED;
  }
}

}  // namespace moe_ascend
