#include "program/simplify.h"

#include <algorithm>
#include <ranges>

#include "program/values.h"

namespace moemesh::program {
namespace {

bool is_received_by(const Node& node) {
  return std::holds_alternative<Settle>(node.work) || std::holds_alternative<Join>(node.work) ||
         std::holds_alternative<Reshard>(node.work);
}

void drop_unread(Program& program) {
  std::vector<bool> is_read(program.buffers.size());
  const auto mark = [&](const Value& view) {
    for (int buffer = view.buffer; buffer != kNone; buffer = program.buffers[buffer].may_view) {
      is_read[buffer] = true;
    }
  };
  const auto is_seen = [&](const Node& node, const Value& output) {
    bool seen = false;
    for_each_view(output, [&](const Value& view) {
      seen = seen || is_read[view.buffer];
      // A write may land in whatever its buffer views.
      for (int buffer = view.buffer; buffer != kNone && !is_received_by(node);
           buffer = program.buffers[buffer].may_view) {
        seen = seen || is_read[buffer] || program.buffers[buffer].kind == Buffer::Kind::Given;
      }
    });
    return seen;
  };
  for_each_result(program, mark);
  std::vector<Node> kept;
  for (size_t number = program.nodes.size(); number-- > 0;) {
    Node& node = program.nodes[number];
    bool is_needed = node.is_needed;
    for (Value& output : node.outputs) {
      if (is_seen(node, output)) {
        is_needed = true;
      } else if (node.skips_outputs) {
        output = {};
      }
    }
    if (!is_needed) continue;
    for_each_view_of(node.inputs, mark);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  program.nodes = std::move(kept);
}

/// Turns reshape and transpose into views.
class CopyRemover {
 public:
  explicit CopyRemover(Program& program)
      : program_(program),
        readers_(program.buffers.size()),
        last_writer_(program.buffers.size(), kNone),
        is_result_(program.buffers.size()) {
    for (int number = 0; number < std::ssize(program.nodes); ++number) {
      const Node& node = program.nodes[number];
      for_each_view_of(node.inputs,
                       [&](const Value& view) { readers_[view.buffer].push_back(number); });
      for_each_view_of(node.outputs, [&](const Value& view) {
        last_writer_[view.buffer] = number;
        if (!is_made(view.buffer) && !is_received_by(node)) last_write_outside_ = number;
      });
    }
    for_each_result(program, [&](const Value& view) { is_result_[view.buffer] = true; });
  }

  void run() {
    for (int number = 0; number < std::ssize(program_.nodes); ++number) {
      const Node& copy = program_.nodes[number];
      if (copy.same_as.defined() && can_stay_unwritten(number) && can_all_read_view(copy)) {
        redirect_readers(copy);
      }
    }
  }

 private:
  [[nodiscard]] bool is_made(int buffer) const {
    return program_.buffers[buffer].kind == Buffer::Kind::Made;
  }

  /// Neither side may change later, nor reach the caller. What lies outside may overlap anything.
  [[nodiscard]] bool can_stay_unwritten(int number) const {
    const Node& copy = program_.nodes[number];
    const int target = copy.outputs[0].buffer;
    const int source = copy.same_as.buffer;
    const bool may_be_viewed = !program_.meshes.empty();
    return !is_result_[target] && last_writer_[target] == number && last_writer_[source] < number &&
           ((is_made(source) && !may_be_viewed) || last_write_outside_ < number);
  }

  /// What `view`, of the copy's output, is in the copy's input.
  static std::optional<Value> in_source(const Node& copy, Value view) {
    if (!strided_view(copy.same_as, nullptr, {}).is_contiguous()) {
      return view == copy.outputs[0] ? std::optional(copy.same_as) : std::nullopt;
    }
    view.buffer = copy.same_as.buffer;
    view.offset += copy.same_as.offset;
    return view;
  }

  [[nodiscard]] bool can_all_read_view(const Node& copy) const {
    const int target = copy.outputs[0].buffer;
    bool can = true;
    for (const int number : readers_[target]) {
      const Node& reader = program_.nodes[number];
      for (size_t input = 0; input < reader.inputs.size(); ++input) {
        for_each_view(reader.inputs[input], [&](const Value& view) {
          if (view.buffer != target) return;
          const std::optional<Value> moved = in_source(copy, view);
          const bool takes_any_strides =
              (reader.stride_bound_inputs >> input & 1) == 0 && &view == &reader.inputs[input];
          can = can && reader.is_staged && moved &&
                (takes_any_strides || moved->strides == view.strides);
        });
      }
    }
    return can;
  }

  void redirect_readers(const Node& copy) {
    const int target = copy.outputs[0].buffer;
    const auto redirect = [&](Value& view) {
      if (view.buffer == target) view = in_source(copy, view).value_or(Value{});
    };
    for (const int number : readers_[target]) {
      for_each_view_of(program_.nodes[number].inputs, redirect);
      redirect(program_.nodes[number].same_as);
    }
  }

  Program& program_;
  std::vector<std::vector<int>> readers_;
  std::vector<int> last_writer_;
  std::vector<bool> is_result_;
  int last_write_outside_ = kNone;
};

}  // namespace

void simplify(Program& program) {
  drop_unread(program);
  CopyRemover(program).run();
  drop_unread(program);
}

}  // namespace moemesh::program
