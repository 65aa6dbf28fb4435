#include "lead/operation.h"

#include "core/check.h"
#include "program/values.h"
#include "spmd/rules.h"
#include "spmd/strategy.h"

namespace moemesh::lead {

std::optional<Range> Part::range_of(char letter) const {
  const auto* found = std::ranges::find(ranges, letter, &std::pair<char, Range>::first);
  return found == ranges.end() ? std::nullopt : std::optional(found->second);
}

Operation::Operation(const program::Node& node) : node_(&node) {
  if (!node.is_staged) fail("{}: slices run only ops on the CPU, on plain arrays", node.name);
  std::vector<Tensor> outlines;
  spmd::Problem problem;
  for (size_t operand = 0; operand < operands(); ++operand) {
    outlines.push_back(program::tensor_of(value(operand), [](const Value& view) {
      return program::strided_view(view, nullptr, {});
    }));
    (operand < inputs() ? problem.inputs : problem.outputs).emplace_back().shape =
        value(operand).shape;
  }
  if (const auto* compute = std::get_if<program::Compute>(&node.work)) {
    type_ = &api::op_types()[compute->op];
    if (type_->rule != nullptr)
      problem.signature = type_->rule(api::ArgumentList(outlines, compute->attributes));
  } else {
    problem.signature = spmd::rules::unary(outlines[0]);
  }
  // A reshape's letters span other values in its result, and a gradient's have no slices' use.
  if (!problem.signature.runs.empty() || (type_ != nullptr && type_->is_backward))
    problem.signature = {};
  signature_ = spmd::resolved_signature(problem);
}

bool Operation::is_shared_by_group(size_t operand, char letter) const {
  return letter == signature_.group.letter && operand < inputs() &&
         signature_.group.size_in(operand) == 1;
}

Value Operation::view(size_t operand, const Part& part) const {
  Value own = value(operand);
  const spmd::Signature::Tiles& tiles = signature_.tiles;
  for (auto [letter, range] : part.ranges) {
    const size_t dim = letters(operand).find(letter);
    if (dim == std::string::npos) continue;
    if (is_shared_by_group(operand, letter)) {
      range = {range.begin / signature_.group.size, ceil_div(range.end, signature_.group.size)};
    } else if (letter == tiles.letter && std::ranges::count(tiles.inputs, operand) > 0) {
      range = {range.begin % tiles.period,
               range.begin % tiles.period + std::min(range.size(), tiles.period)};
    }
    own = cut_view(std::move(own), dim, range);
  }
  return own;
}

Range Operation::range_for(size_t operand, char letter, Range own) const {
  const int64_t size = is_shared_by_group(operand, letter) ? signature_.group.size : 1;
  return {own.begin * size, own.end * size};
}

void Operation::add_parts(int slice, char letter, Range range, std::vector<Part>& parts) const {
  const int64_t unit = letter == signature_.group.letter   ? signature_.group.size
                       : letter == signature_.tiles.letter ? signature_.tiles.period
                                                           : 1;
  const int64_t first = std::min(round_up(range.begin, unit), range.end);
  const int64_t last = std::max(range.end / unit * unit, first);
  for (const Range own : {Range{range.begin, first}, Range{first, last}, Range{last, range.end}}) {
    if (own.size() > 0) parts.push_back({slice, {{letter, own}}});
  }
}

bool Operation::gives_term(const Part& part) const {
  return std::ranges::any_of(part.ranges, [&](const auto& cut) {
    return letters(inputs()).find(cut.first) == std::string::npos;
  });
}

std::optional<Heads> Operation::heads() const {
  const size_t dim = letters(inputs()).find('h');
  if (dim == std::string::npos) return std::nullopt;
  const int64_t count = value(inputs()).shape[dim];
  return Heads{count, signature_.group.letter == 'h' ? signature_.group.size : 1,
               signature_.tiles.letter == 'h' ? signature_.tiles.period : count};
}

}  // namespace moemesh::lead
