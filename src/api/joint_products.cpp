#include "api/joint_products.h"

#include <algorithm>

#include "api/op_type.h"

namespace moemesh::api {
namespace {

/// How many nodes back a matmul looks for another of its input.
constexpr int kMostNodesPassed = 48;

/// The arithmetic of a node that multiplies by the transposes of single matrices, or null.
const Arithmetic* arithmetic_of_product(const program::Node& node) {
  if (const auto* joint = std::get_if<program::Products>(&node.work)) return &joint->arithmetic;
  const auto* compute = std::get_if<program::Compute>(&node.work);
  if (compute == nullptr || !node.is_staged || op_types()[compute->op].name != "matmul")
    return nullptr;
  const program::Value& x = node.inputs[0];
  const program::Value& y = node.inputs[1];
  const bool transposes_only_y = compute->attributes == std::vector<int64_t>{0, 1};
  const bool suits = transposes_only_y && x.parts.empty() && y.parts.empty() &&
                     x.shape.size() >= 2 && y.shape.size() == 2 &&
                     std::ranges::count(node.outputs[0].shape, 0) == 0;
  return suits ? &compute->arithmetic : nullptr;
}

bool any_overlap(const std::vector<program::Value>& written,
                 const std::vector<program::Value>& others, const program::Sharing& sharing) {
  bool overlaps = false;
  program::for_each_view_of(written, [&](const program::Value& view) {
    for (const program::Value& other : others) overlaps |= sharing.may_overlap(view, other);
  });
  return overlaps;
}

/// The earlier node that this one may join, or null.
program::Node* host_for(const program::Node& node, std::vector<program::Node>& earlier,
                        const program::Sharing& sharing) {
  const Arithmetic* arithmetic = arithmetic_of_product(node);
  if (arithmetic == nullptr || any_overlap(node.outputs, node.inputs, sharing)) return nullptr;
  for (int back = 1; back <= std::min<int64_t>(kMostNodesPassed, std::ssize(earlier)); ++back) {
    program::Node& other = earlier[earlier.size() - back];
    if (!other.is_staged || any_overlap(other.outputs, node.inputs, sharing) ||
        any_overlap(node.outputs, other.inputs, sharing) ||
        any_overlap(node.outputs, other.outputs, sharing)) {
      return nullptr;
    }
    const Arithmetic* others = arithmetic_of_product(other);
    if (others != nullptr && *others == *arithmetic && other.slice == node.slice &&
        other.inputs[0] == node.inputs[0] && !any_overlap(other.outputs, other.inputs, sharing)) {
      return &other;
    }
  }
  return nullptr;
}

}  // namespace

std::shared_ptr<const program::Program> with_joint_products(
    std::shared_ptr<const program::Program> program, const program::Sharing& sharing) {
  if (std::ranges::count_if(program->nodes, arithmetic_of_product) < 2) return program;
  auto joined = std::make_shared<program::Program>(*program);
  for (program::Node& node : std::exchange(joined->nodes, {})) {
    program::Node* host = host_for(node, joined->nodes, sharing);
    if (host == nullptr) {
      joined->nodes.push_back(std::move(node));
      continue;
    }
    host->work = program::Products{*arithmetic_of_product(node)};
    host->inputs.push_back(std::move(node.inputs[1]));
    host->outputs.push_back(std::move(node.outputs[0]));
  }
  return joined->nodes.size() < program->nodes.size() ? joined : program;
}

}  // namespace moemesh::api
