#include "api/dist_outline.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/check.h"
#include "spmd/report.h"

namespace moemesh {
namespace api::sharded {
namespace {

template <class Value>
Value attribute_as(std::string_view name, std::string_view kind, const SpmdAttribute& attribute) {
  const auto* value = std::get_if<Value>(&attribute);
  if (value == nullptr) fail("attribute {} must be {}", name, kind);
  return *value;
}

}  // namespace

bool NamedArguments::read(std::string_view name, Tensor& value) {
  Argument& argument = tensors_.emplace_back(Argument{name, {}, {}});
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const SpmdInput& input = inputs_[index];
    if (input.name.empty() ? index + 1 != tensors_.size() : input.name != name) continue;
    if (argument.given) fail("input {} is given twice", name);
    argument.given = index;
    if (!input.shape) continue;
    const DType usual = name == "ids" ? DType::Int32 : DType::Float32;
    value = argument.tensor = Tensor::view(nullptr, *input.shape, input.dtype.value_or(usual));
  }
  return argument.tensor.defined();
}

bool NamedArguments::read(std::string_view name, bool& value) {
  const auto attribute = take(name);
  if (attribute) value = attribute_as<bool>(name, "true or false", *attribute);
  return attribute.has_value();
}

bool NamedArguments::read(std::string_view name, int64_t& value) {
  const auto attribute = take(name);
  if (attribute) value = attribute_as<int64_t>(name, "an integer", *attribute);
  return attribute.has_value();
}

bool NamedArguments::read(std::string_view name, std::vector<int64_t>& value) {
  const auto attribute = take(name);
  if (!attribute) return false;
  const auto* one = std::get_if<int64_t>(&*attribute);
  value = one != nullptr ? Shape{*one} : attribute_as<Shape>(name, "integers", *attribute);
  return true;
}

bool NamedArguments::read(std::string_view name, float& value) {
  const auto attribute = take(name);
  if (!attribute) return false;
  const auto* whole = std::get_if<int64_t>(&*attribute);
  value = whole != nullptr ? static_cast<float>(*whole)
                           : static_cast<float>(attribute_as<double>(name, "a number", *attribute));
  return true;
}

bool NamedArguments::read(std::string_view name, std::optional<float>& value) {
  float number = 0;
  if (!read(name, number)) return false;
  value = number;
  return true;
}

std::optional<size_t> NamedArguments::read_choice(std::string_view name,
                                                  const std::vector<std::string_view>& names) {
  const auto attribute = take(name);
  if (!attribute) return std::nullopt;
  const auto choice = attribute_as<std::string>(name, "a name", *attribute);
  const auto found = std::find(names.begin(), names.end(), choice);
  if (found == names.end()) {
    fail("attribute {} must be one of {}; got '{}'", name, fmt::join(names, ", "), choice);
  }
  return found - names.begin();
}

std::optional<SpmdAttribute> NamedArguments::take(std::string_view name) {
  auto entry = attrs_.extract(std::string(name));
  if (entry.empty()) return std::nullopt;
  return std::move(entry.mapped());
}

void NamedArguments::fail_without(std::string_view name) { fail("{} is missing", name); }

const std::vector<NamedArguments::Argument>& NamedArguments::tensors() const {
  if (!attrs_.empty()) fail("there is no attribute '{}'", attrs_.begin()->first);
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const auto took_it = [&](const Argument& argument) { return argument.given == index; };
    if (std::any_of(tensors_.begin(), tensors_.end(), took_it)) continue;
    if (!inputs_[index].name.empty()) fail("there is no input '{}'", inputs_[index].name);
    fail("expected at most {} inputs; got {}", tensors_.size(), inputs_.size());
  }
  return tensors_;
}

}  // namespace api::sharded

namespace {

api::sharded::OutlinedOp find_outlined_op(const std::string& name) {
  std::vector<std::string_view> known;
  for (const api::sharded::OutlinedOp& op : api::sharded::outlined_ops()) {
    if (op.name == name) return op;
    known.emplace_back(op.name);
  }
  fail("infer_spmd: unknown op '{}'; expected one of {}", name, fmt::join(known, ", "));
}

SpmdResult infer_outlined(const api::sharded::OutlinedOp& op, const Shape& mesh,
                          const std::vector<SpmdInput>& inputs,
                          const std::map<std::string, SpmdAttribute>& attrs,
                          spmd::TieBreak tie_break) {
  spmd::check_mesh({mesh, {}});
  api::sharded::NamedArguments given(inputs, attrs);
  const api::sharded::OpOutline outline = op.outline(given);
  const auto& arguments = given.tensors();
  spmd::Problem problem{op.name, mesh, outline.signature.value_or(spmd::Signature{}), {}, {}};
  for (const auto& [name, tensor, place] : arguments) {
    Placements placements(mesh.size());
    if (place && tensor.defined() && !inputs[*place].placements.empty()) {
      placements = spmd::checked_placements(name, tensor, mesh, inputs[*place].placements);
    }
    problem.inputs.push_back(spmd::spec_of(tensor, placements));
  }
  for (const meta::Spec& output : outline.outputs) {
    problem.outputs.push_back(spmd::spec_of(output.outline(), {}));
  }
  const spmd::Layouts layouts = spmd::infer_layouts(problem, tie_break);

  SpmdResult result{{}, {}, layouts.exchange_dims, outline.signature.has_value()};
  result.inputs.resize(inputs.size());
  for (size_t input = 0; input < arguments.size(); ++input) {
    const auto& [name, tensor, place] = arguments[input];
    if (!place || !tensor.defined()) continue;
    result.inputs[*place] = spmd::report(name, problem.inputs[input], mesh, layouts.inputs[input]);
  }
  for (size_t output = 0; output < layouts.outputs.size(); ++output) {
    spmd::Spec& made = problem.outputs[output];
    if (!made.defined) continue;
    made.placements = layouts.outputs[output];
    result.outputs.push_back(
        spmd::report(outline.output_names[output], made, mesh, made.placements));
  }
  return result;
}

}  // namespace

SpmdResult infer_spmd(const std::string& op, const Shape& mesh_shape,
                      const std::vector<SpmdInput>& inputs,
                      const std::map<std::string, SpmdAttribute>& attrs,
                      const std::string& tie_break) {
  if (tie_break != "first" && tie_break != "cost") {
    fail("infer_spmd: tie_break must be 'first' or 'cost'; got '{}'", tie_break);
  }
  const api::sharded::OutlinedOp outlined = find_outlined_op(op);
  try {
    return infer_outlined(outlined, mesh_shape, inputs, attrs,
                          tie_break == "first" ? spmd::TieBreak::First : spmd::cost_tie_break());
  } catch (const std::exception&) {
    rethrow_naming(op);
  }
}

}  // namespace moemesh
