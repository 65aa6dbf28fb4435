// The emulator's stand-in for the toolkit's operator framework: what op_host/ uses of it, with the
// vendor's names. Members in lower case are the emulator's own. C++11, as op_host/ is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace ge {

enum DataType {
  DT_FLOAT = 0,
  DT_FLOAT16 = 1,
  DT_INT8 = 2,
  DT_INT32 = 3,
  DT_UINT8 = 4,
  DT_INT64 = 9,
  DT_BF16 = 27
};
enum Format { FORMAT_ND = 2 };
using graphStatus = uint32_t;
constexpr graphStatus GRAPH_SUCCESS = 0;
constexpr graphStatus GRAPH_FAILED = 0xFFFFFFFF;

}  // namespace ge

namespace moe_ascend {
struct Platform;
}

namespace gert {

struct Shape {
  size_t GetDimNum() const { return dims.size(); }
  int64_t GetDim(size_t i) const { return dims.at(i); }
  void SetDimNum(size_t count) { dims.resize(count); }
  void SetDim(size_t i, int64_t size) { dims.at(i) = size; }
  std::vector<int64_t> dims;
};

// The vendor has two types.
struct StorageShape {
  const Shape& GetStorageShape() const { return shape; }
  ge::DataType GetDataType() const { return type; }
  Shape shape;
  ge::DataType type;
  bool given;
};
using CompileTimeTensorDesc = StorageShape;

template <typename T>
struct TypedContinuousVector {
  size_t GetSize() const { return values.size(); }
  const T* GetData() const { return values.data(); }
  std::vector<T> values;
};

// An attribute is null to a reader of another type, where the vendor's would give its bytes.
struct RuntimeAttrs {
  template <typename T>
  using ByIndex = std::map<size_t, T>;

  template <typename T>
  const T* GetAttrPointer(size_t index) const {
    const ByIndex<T>& values = of_type(static_cast<const T*>(nullptr));
    return values.count(index) == 0 ? nullptr : &values.at(index);
  }
  const TypedContinuousVector<int64_t>* GetListInt(size_t index) const {
    return lists.count(index) == 0 ? nullptr : &lists.at(index);
  }

  const ByIndex<int64_t>& of_type(const int64_t* /*tag*/) const { return integers; }
  const ByIndex<bool>& of_type(const bool* /*tag*/) const { return flags; }
  const ByIndex<float>& of_type(const float* /*tag*/) const { return floats; }
  ByIndex<int64_t> integers;
  ByIndex<bool> flags;
  ByIndex<float> floats;
  ByIndex<TypedContinuousVector<int64_t>> lists;
};

struct TilingData {
  size_t GetCapacity() const { return bytes.size(); }
  void* GetData() { return bytes.data(); }
  void SetDataSize(size_t size) { bytes.resize(size); }
  std::vector<uint8_t> bytes = std::vector<uint8_t>(2048);
};

struct Node {
  const char* GetNodeType() const { return type.c_str(); }
  const RuntimeAttrs* GetAttrs() const { return &attributes; }

  // By its place in the definition; null if it is left out.
  const StorageShape* declared_input(size_t index) const {
    return inputs.at(index).given ? &inputs[index] : nullptr;
  }
  // By its place among those that are given.
  const StorageShape* given_input(size_t index) const {
    for (const StorageShape& input : inputs) {
      if (input.given && index-- == 0) return &input;
    }
    return nullptr;
  }

  std::string type;
  std::vector<StorageShape> inputs, outputs;
  RuntimeAttrs attributes;
};

struct InferShapeContext : Node {
  const Shape* GetInputShape(size_t i) const { return &given_input(i)->shape; }
  Shape* GetOutputShape(size_t i) { return &outputs.at(i).shape; }
};

struct InferDataTypeContext : Node {
  ge::DataType GetInputDataType(size_t i) const { return given_input(i)->type; }
  void SetOutputDataType(size_t i, ge::DataType dtype) { outputs.at(i).type = dtype; }
};

struct TilingContext : Node {
  const StorageShape* GetInputShape(size_t i) const { return given_input(i); }
  const StorageShape* GetOptionalInputShape(size_t i) const { return declared_input(i); }
  const StorageShape* GetOutputShape(size_t i) const { return &outputs.at(i); }
  const CompileTimeTensorDesc* GetInputDesc(size_t i) const { return given_input(i); }
  const CompileTimeTensorDesc* GetOptionalInputDesc(size_t i) const { return declared_input(i); }
  const CompileTimeTensorDesc* GetOutputDesc(size_t i) const { return &outputs.at(i); }
  const moe_ascend::Platform* GetPlatformInfo() const { return platform; }
  TilingData* GetRawTilingData() { return &tiling; }
  size_t* GetWorkspaceSizes(size_t /*count*/) { return &workspace_bytes; }
  void SetBlockDim(uint32_t blocks) { block_dim = blocks; }
  void SetTilingKey(uint64_t /*key*/) {}
  void SetScheduleMode(uint32_t /*mode*/) {}

  const moe_ascend::Platform* platform = nullptr;
  TilingData tiling;
  size_t workspace_bytes = 0;
  uint32_t block_dim = 0;
};

}  // namespace gert

namespace ops {

enum Option { OPTIONAL, REQUIRED };

struct OpParamDef {
  OpParamDef& ParamType(Option option) { return presence = option, *this; }
  OpParamDef& DataType(const std::vector<ge::DataType>& all) { return types = all, *this; }
  OpParamDef& Format(const std::vector<ge::Format>& /*formats*/) { return *this; }
  OpParamDef& UnknownShapeFormat(const std::vector<ge::Format>& /*formats*/) { return *this; }
  OpParamDef& AutoContiguous() { return *this; }

  const char* name;
  Option presence;
  std::vector<ge::DataType> types;
};

// aclnn passes every attribute, so the defaults are not kept.
struct OpAttrDef {
  enum class Kind : uint8_t { kInt, kBool, kFloat, kListInt };
  OpAttrDef& AttrType(Option /*option*/) { return *this; }
  void Int(int64_t /*otherwise*/ = 0) { kind = Kind::kInt; }
  void Bool(bool /*otherwise*/) { kind = Kind::kBool; }
  void Float(float /*otherwise*/) { kind = Kind::kFloat; }
  void ListInt(const std::vector<int64_t>& /*otherwise*/ = {}) { kind = Kind::kListInt; }

  const char* name;
  Kind kind;
};

struct OpDef {
  template <typename Context>
  using Step = ge::graphStatus (*)(Context*);

  explicit OpDef(const char* /*type*/) {}
  OpParamDef& Input(const char* name) { return add(inputs, {name, REQUIRED, {}}); }
  OpParamDef& Output(const char* name) { return add(outputs, {name, REQUIRED, {}}); }
  OpAttrDef& Attr(const char* name) { return add(attributes, {name, OpAttrDef::Kind::kInt}); }
  void SetInferShape(Step<gert::InferShapeContext> step) { infer_shapes = step; }
  void SetInferDataType(Step<gert::InferDataTypeContext> step) { infer_types = step; }
  OpDef& AICore() { return *this; }
  void SetTiling(Step<gert::TilingContext> step) { tile = step; }
  void AddConfig(const char* /*soc*/) {}

  template <typename T>
  static T& add(std::deque<T>& all, const T& one) {
    all.push_back(one);
    return all.back();
  }
  // Outlives calls made during exit.
  static std::map<std::string, OpDef>& registry() {
    static auto& all = *new std::map<std::string, OpDef>();
    return all;
  }

  std::deque<OpParamDef> inputs, outputs;
  std::deque<OpAttrDef> attributes;
  Step<gert::InferShapeContext> infer_shapes = nullptr;
  Step<gert::InferDataTypeContext> infer_types = nullptr;
  Step<gert::TilingContext> tile = nullptr;
};

}  // namespace ops

#define OP_ADD(Type) \
  static const bool k##Type##Added = ops::OpDef::registry().emplace(#Type, Type(#Type)).second
