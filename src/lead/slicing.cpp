#include "lead/slicing.h"

#include <algorithm>
#include <set>

#include "core/check.h"
#include "lead/assign.h"
#include "program/values.h"

namespace moemesh::lead {
namespace {

using program::kNone;
using Terms = std::vector<std::optional<Value>>;  // for each slice

/// A view of a state, in a piece that has only some bytes of each row.
Value in_state_piece(Value view, const Tensor& rows, Range held, int buffer) {
  const int64_t row = rows.size(1);
  view.buffer = buffer;
  if (held.size() == row) return view;
  view.offset = view.offset / row * held.size() + view.offset % row - held.begin;
  for (int64_t& stride : view.strides)
    stride = stride % row == 0 ? stride / row * held.size() : stride;
  return view;
}

/// Goes forwards, and writes each part with the transfers that it needs. The result is right
/// whichever parts were chosen.
class Writer {
 public:
  Writer(const program::Program& whole, const Operands& operands, const Job& job)
      : operands_(operands), job_(job), parts_(whole, operands, job) {
    summary_.weight_bytes_of_slices.resize(job.slices.size());
  }

  Slicing write(std::span<const Operation> operations, const Assignment& assignment) {
    Wanted inputs, results;
    for (int space = 0; space < std::ssize(operands_.spaces); ++space) {
      if (operands_.spaces[space].given != kNone) inputs[space] = assignment.inputs[space];
      if (!assignment.results[space].empty())
        of_slices(results, space)[0] = assignment.results[space];
    }
    parts_.provide(inputs);
    parts_.gathers = 0;  // The inputs are nobody's results.
    for (size_t number = 0; number < operations.size(); ++number)
      write_node(operations[number], assignment.work[number]);
    parts_.provide(results);
    for (const auto& [space, bytes] : results) parts_.give_to_caller(space, bytes[0]);
    summary_.reductions = parts_.reductions;
    summary_.gathers = parts_.gathers;
    summary_.bytes_sent = parts_.bytes_sent;
    return {std::move(parts_.ranks), std::move(summary_)};
  }

 private:
  std::vector<ByteSet>& of_slices(Wanted& wanted, int space) const {
    return wanted.try_emplace(space, job_.slices.size()).first->second;
  }

  void provide_inputs(const Operation& op, const Work& work) {
    Wanted wanted;
    for (size_t input = 0; input < op.inputs(); ++input) {
      const int space = operands_.home_of(op.value(input)).space;
      if (space == kNone || std::ranges::count(work.term_inputs, input) > 0) continue;
      for (const Part& part : work.parts) {
        ByteSet& bytes = of_slices(wanted, space)[part.slice];
        bytes = bytes | ByteSet(operands_.at_home(op.view(input, part)));
      }
    }
    parts_.provide(wanted);
  }

  void write_node(const Operation& op, const Work& work) {
    provide_inputs(op, work);
    for (const Value& output : op.node().outputs) parts_.overwrite(output);
    if (work.parts.empty()) return;
    count(op, work);
    if (work.gives_terms) return write_terms(op, work);
    for (const Part& part : work.parts) {
      program::Node node = with_inputs(op, work, part);
      for (size_t output = op.inputs(); output < op.operands(); ++output) {
        node.outputs.push_back(on_slice(part.slice, op.view(output, part)));
        parts_.note_filled(part.slice, op.view(output, part));
      }
      parts_.add(part.slice, std::move(node), work.is_fixed);
    }
  }

  Value sum_of(int slice, std::vector<Value> terms, const Dims& shape) {
    if (terms.size() == 1) return terms[0];
    Value sum = parts_.make(slice, shape, DType::Float32);
    parts_.add(slice, {"slices", program::Sum{}, std::move(terms), {sum}});
    return sum;
  }

  void write_terms(const Operation& op, const Work& work) {
    const Value& sum = op.value(op.inputs());
    std::vector<std::vector<Value>> own(job_.slices.size());
    for (const Part& part : work.parts) {
      const auto has_term = [&](size_t input) {
        return terms_of(op.value(input))[part.slice].has_value();
      };
      if (!work.term_inputs.empty() && std::ranges::none_of(work.term_inputs, has_term)) continue;
      const bool fills_all = op.view(op.inputs(), part).shape == sum.shape;
      Value term = own[part.slice].emplace_back(
          fills_all ? parts_.make(part.slice, sum.shape, DType::Float32)
                    : sum_of(part.slice, {}, sum.shape));
      for (const auto& [letter, range] : part.ranges) {
        const size_t dim = op.letters(op.inputs()).find(letter);
        if (dim != std::string::npos) term = cut_view(std::move(term), dim, range);
      }
      program::Node node = with_inputs(op, work, part);
      node.outputs = {std::move(term)};
      parts_.add(part.slice, std::move(node));
    }
    Terms terms(own.size());
    for (int slice = 0; slice < std::ssize(own); ++slice) {
      if (!own[slice].empty()) terms[slice] = sum_of(slice, std::move(own[slice]), sum.shape);
    }
    if (!work.are_terms_passed_on) return parts_.reduce(terms, sum, work.needed_by);
    terms_of(sum) = std::move(terms);
  }

  Terms& terms_of(const Value& value) { return passed_terms_[value.buffer]; }

  program::Node with_inputs(const Operation& op, const Work& work, const Part& part) {
    program::Node node{op.node().name, op.node().work, {}, {}};
    for (size_t input = 0; input < op.inputs(); ++input) {
      Value view = op.view(input, part);
      if (std::ranges::count(work.term_inputs, input) > 0) {
        const std::optional<Value>& term = terms_of(view)[part.slice];
        const int64_t values = operands_.spaces[operands_.home_of(view).space].bytes / 4;
        view.buffer = (term ? *term : sum_of(part.slice, {}, {values})).buffer;
        node.inputs.push_back(std::move(view));
      } else {
        node.inputs.push_back(on_slice(part.slice, view));
      }
    }
    if (const auto& addend = op.signature().addend;
        addend && part.range_of(addend->letter).value_or(Range{}).begin > 0)
      node.inputs[addend->input] = {};
    if (op.type() == nullptr || op.type()->ids < 0) return node;
    if (const std::optional<Range> experts = part.range_of('e')) {
      Value& ids = node.inputs[op.type()->ids];
      const Value own = parts_.make(part.slice, ids.shape, DType::Int32);
      const program::Renumber among{op.value(op.type()->stack).shape[0], experts->begin,
                                    experts->end};
      parts_.add(part.slice, {node.name, among, {std::exchange(ids, own)}, {own}});
    }
    return node;
  }

  Value on_slice(int slice, const Value& view) {
    const Spread* spread = operands_.home_of(view).spread;
    if (spread == nullptr) return parts_.in_space(slice, view);
    const bool is_constant = spread->options().role == MOEMESH_ROLE_CONSTANT;
    if (is_constant && parts_.rank_of(slice) == 0) return view;
    const Tensor& whole = spread->whole();
    const Value at_home = operands_.at_home(view);
    const spmd::Box box = spread->holds_weights() ? box_in(whole, at_home)
                                                  : spmd::Box{{0, 1}, columns_in(whole, at_home)};
    const auto piece = std::ranges::find_if(spread->pieces(), [&](const Spread::Piece& held) {
      return is_constant ? parts_.rank_of(held.slice) == parts_.rank_of(slice)
                         : held.slice == slice && spmd::covers(held.box, box);
    });
    if (piece == spread->pieces().end())
      fail<Error>("slice {} lacks its part of {}", slice, describe(whole));
    Value own = parts_.piece(*piece, spread->piece_storage());
    if (!spread->holds_weights()) return in_state_piece(at_home, whole, piece->box[1], own.buffer);
    for (size_t dim = 0; dim < box.size(); ++dim) {
      own =
          cut_view(std::move(own), dim,
                   {box[dim].begin - piece->box[dim].begin, box[dim].end - piece->box[dim].begin});
    }
    return own;
  }

  void count(const Operation& op, const Work& work) {
    summary_.unshared_ops += work.is_fixed ? 1 : 0;
    const api::OpType* type = op.type();
    for (size_t input = 0; type != nullptr && input < op.inputs(); ++input) {
      if (!type->inputs[input].is_weight || !op.value(input).defined()) continue;
      const double odds = type->ids < 0 ? 1
                                        : static_cast<double>(op.value(type->ids).shape[1]) /
                                              static_cast<double>(op.value(input).shape[0]);
      const auto bytes_of = [&](const Value& view) {
        return odds * static_cast<double>(view.storage.value_bytes(view.shape));
      };
      summary_.weight_bytes += bytes_of(op.value(input));
      for (const Part& part : work.parts)
        summary_.weight_bytes_of_slices[part.slice] += bytes_of(op.view(input, part));
    }
  }

  const Operands& operands_;
  const Job& job_;
  Parts parts_;
  std::map<int, Terms> passed_terms_;  // by the whole program's buffers
  Summary summary_;
};

/// They are small, so every other rank gets all of each.
void place_constants(const Operands& operands, const Job& job) {
  for (const Home& home : operands.homes) {
    Spread* constant = home.spread;
    if (constant == nullptr || constant->options().role != MOEMESH_ROLE_CONSTANT ||
        !constant->pieces().empty())
      continue;
    std::vector<Share> shares;
    for (int slice = 0; slice < std::ssize(job.slices); ++slice) {
      if (job.slices[slice].rank > 0 && job.slices[slice].local == 0)
        shares.push_back({slice, spmd::whole_box(constant->whole().shape())});
    }
    if (!shares.empty()) constant->place(shares);
  }
}

}  // namespace

Slicing slice_program(const program::Program& whole, std::span<const Tensor* const> leaves,
                      std::span<const program::Alias> aliases, const Job& job) {
  if (std::ranges::any_of(whole.results, [](const auto& result) { return result.value.defined(); }))
    fail("a program on spread memory must write its results to its arguments");
  Operands operands(whole, leaves, aliases, job);
  const std::vector<Operation> operations(whole.nodes.begin(), whole.nodes.end());
  const Assignment assignment = assign(operations, operands, job);
  place_constants(operands, job);
  return Writer(whole, operands, job).write(operations, assignment);
}

}  // namespace moemesh::lead
