#include "emulator/framework.h"

#include <algorithm>

#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

namespace ascend_sim {
namespace {

using moe_ascend::Array;
using AttributeKind = ops::OpAttrDef::Kind;

class CallReader {
 public:
  CallReader(const std::string& op, const std::vector<Argument>& arguments)
      : arguments_(arguments) {
    node_.type = op;
    const auto found = ops::OpDef::registry().find(op);
    if (found == ops::OpDef::registry().end()) refuse("there is no such operator");
    definition_ = &found->second;
    for (const ops::OpParamDef& input : definition_->inputs) read_tensor(input, false);
    for (size_t i = 0; i < definition_->attributes.size(); ++i) read_attribute(i);
    for (const ops::OpParamDef& output : definition_->outputs) read_tensor(output, true);
    if (next_ != arguments.size()) refuse("there are too many arguments");
  }

  PreparedCall prepare(const Soc& soc) const {
    require_variant();
    auto tiling = context<gert::TilingContext>();
    tiling.platform = &soc.platform;
    run_step(definition_->tile, tiling);
    require_inferred_outputs();
    const size_t system_bytes =
        platform_ascendc::PlatformAscendC(&soc.platform).GetLibApiWorkSpaceSize();
    return {kernel(),         tensors_,     tiling.tiling.bytes,
            tiling.block_dim, system_bytes, tiling.workspace_bytes};
  }

 private:
  struct Given {
    const ops::OpParamDef* definition;
    Type type;
  };

  [[noreturn]] void refuse(const std::string& problem) const {
    throw std::invalid_argument(node_.type + ": " + problem);
  }

  template <typename T>
  const T& take(const char* name) {
    const T* value = next_ < arguments_.size() ? std::get_if<T>(&arguments_[next_++]) : nullptr;
    if (value == nullptr) refuse(std::string(name) + " is missing, or of another type");
    return *value;
  }

  void read_tensor(const ops::OpParamDef& definition, bool is_output) {
    const Array& array = take<Array>(definition.name);
    if (array.defined()) {
      given_.push_back({&definition, array.type});
    } else if (definition.presence == ops::REQUIRED) {
      refuse(std::string(definition.name) + " is required");
    }
    (is_output ? node_.outputs : node_.inputs)
        .push_back({{array.shape}, static_cast<ge::DataType>(dtype_code(array)), array.defined()});
    tensors_.push_back({definition.name, array.data, array.bytes(), is_output});
  }

  void read_attribute(size_t index) {
    const auto [name, kind] = definition_->attributes[index];
    gert::RuntimeAttrs& all = node_.attributes;
    if (kind == AttributeKind::kInt) all.integers[index] = take<int64_t>(name);
    if (kind == AttributeKind::kBool) all.flags[index] = take<bool>(name);
    if (kind == AttributeKind::kFloat) all.floats[index] = static_cast<float>(take<double>(name));
    if (kind == AttributeKind::kListInt) all.lists[index] = {take<moe_ascend::Shape>(name)};
  }

  void require_variant() const {
    for (size_t variant = 0; variant < definition_->inputs[0].types.size(); ++variant) {
      const auto fits = [variant](const Given& tensor) {
        return tensor.definition->types.at(variant) == moe_ascend::code_of(tensor.type);
      };
      if (std::all_of(given_.begin(), given_.end(), fits)) return;
    }
    std::string types;
    for (const Given& tensor : given_) {
      types.append(types.empty() ? "" : ", ").append(name_of(tensor.type));
    }
    refuse("no kernel takes " + types);
  }

  template <typename Context>
  Context context() const {
    Context made;
    static_cast<gert::Node&>(made) = node_;
    return made;
  }

  template <typename Context>
  void run_step(ops::OpDef::Step<Context> step, Context& context) const {
    if (step(&context) != ge::GRAPH_SUCCESS) refuse("its arguments were refused; see stderr");
  }

  // Only a graph compiler asks for these. Here they must foretell what the caller gave.
  void require_inferred_outputs() const {
    auto shapes = context<gert::InferShapeContext>();
    auto types = context<gert::InferDataTypeContext>();
    shapes.outputs = types.outputs = std::vector<gert::StorageShape>(node_.outputs.size());
    run_step(definition_->infer_shapes, shapes);
    run_step(definition_->infer_types, types);
    for (size_t i = 0; i < node_.outputs.size(); ++i) {
      if (shapes.outputs[i].shape.dims != node_.outputs[i].shape.dims ||
          types.outputs[i].type != node_.outputs[i].type) {
        refuse(std::string(definition_->outputs[i].name) + " is not what inference gives");
      }
    }
  }

  Kernel kernel() const {
    for (const CompiledKernel& compiled : compiled_kernels()) {
      if (compiled.op != node_.type) continue;
      if (compiled.typed_input < 0 || given_.at(compiled.typed_input).type == compiled.type) {
        return compiled.kernel;
      }
    }
    refuse("the emulator lacks this kernel");
  }

  const std::vector<Argument>& arguments_;
  size_t next_ = 0;
  const ops::OpDef* definition_ = nullptr;
  gert::Node node_;
  std::vector<Given> given_;
  std::vector<TensorArgument> tensors_;
};

}  // namespace

PreparedCall prepare(const Soc& soc, const std::string& op,
                     const std::vector<Argument>& arguments) {
  return CallReader(op, arguments).prepare(soc);
}

Report execute(const Soc& soc, const PreparedCall& call, void* workspace,
               const LaunchOptions& options) {
  const auto entry = [&call](uint8_t* system_workspace, uint8_t* tiling) {
    std::vector<uint8_t*> addresses;
    addresses.reserve(call.tensors.size() + 2);
    for (const TensorArgument& tensor : call.tensors) {
      addresses.push_back(static_cast<uint8_t*>(tensor.data));
    }
    addresses.insert(addresses.end(), {system_workspace, tiling});
    call.kernel(addresses);
  };
  auto* own = workspace == nullptr ? nullptr : static_cast<uint8_t*>(workspace) + call.system_bytes;
  return run(soc,
             {entry, call.tensors, call.block_dim, call.workspace_bytes - call.system_bytes,
              call.tiling.data(), call.tiling.size(), own},
             options);
}

}  // namespace ascend_sim
