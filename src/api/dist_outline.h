// Calls an op's shape function and sharding rule by name, on tensors that have no data.
#pragma once

#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "meta/spec.h"
#include "moemesh/spmd.h"
#include "spmd/signature.h"

namespace moemesh::api::sharded {

/// Hands infer_spmd's arguments to the generated code, which asks for them in the op's order.
class NamedArguments {
 public:
  struct Argument {
    std::string_view name;
    Tensor tensor;
    std::optional<size_t> given;  ///< Its place among the caller's inputs.
  };

  NamedArguments(const std::vector<SpmdInput>& inputs, std::map<std::string, SpmdAttribute> attrs)
      : inputs_(inputs), attrs_(std::move(attrs)) {}

  /// Each leaves `value` as it is, and returns false, if the caller gave none.
  bool read(std::string_view name, Tensor& value);
  bool read(std::string_view name, bool& value);
  bool read(std::string_view name, int64_t& value);
  bool read(std::string_view name, std::vector<int64_t>& value);
  bool read(std::string_view name, float& value);
  bool read(std::string_view name, std::optional<float>& value);
  template <class Enum>
  requires std::is_enum_v<Enum>
  bool read(std::string_view name, Enum& value) {
    const auto names = value_names(value);
    const std::optional<size_t> choice = read_choice(name, {names.begin(), names.end()});
    if (choice) value = static_cast<Enum>(*choice);
    return choice.has_value();
  }

  template <class Value>
  void require(std::string_view name, Value& value) {
    if (!read(name, value)) fail_without(name);
  }

  /// Every tensor of the op. Throws if the caller gave something that the op did not ask for.
  [[nodiscard]] const std::vector<Argument>& tensors() const;

 private:
  std::optional<SpmdAttribute> take(std::string_view name);
  std::optional<size_t> read_choice(std::string_view name,
                                    const std::vector<std::string_view>& names);
  [[noreturn]] static void fail_without(std::string_view name);

  const std::vector<SpmdInput>& inputs_;
  std::map<std::string, SpmdAttribute> attrs_;
  std::vector<Argument> tensors_;
};

struct OpOutline {
  std::vector<std::string_view> output_names;
  meta::Specs outputs;
  std::optional<spmd::Signature> signature;
};

struct OutlinedOp {
  std::string_view name;
  OpOutline (*outline)(NamedArguments&);
};

std::vector<OutlinedOp> outlined_ops();

}  // namespace moemesh::api::sharded
