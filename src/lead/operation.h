// A node with its sharding rule, and the parts into which that lets it be cut.
#pragma once

#include <utility>

#include "api/op_type.h"
#include "lead/operands.h"

namespace moemesh::lead {

/// One call of a node's op on one slice: a range for some of the rule's letters.
struct Part {
  int slice = 0;
  SmallVector<std::pair<char, Range>, 3> ranges = {};

  [[nodiscard]] std::optional<Range> range_of(char letter) const;
};

/// Its operands are the inputs, and then the outputs.
class Operation {
 public:
  explicit Operation(const program::Node& node);

  [[nodiscard]] const program::Node& node() const { return *node_; }
  [[nodiscard]] const spmd::Signature& signature() const { return signature_; }
  /// Null for a copy.
  [[nodiscard]] const api::OpType* type() const { return type_; }

  [[nodiscard]] size_t inputs() const { return node_->inputs.size(); }
  [[nodiscard]] size_t operands() const { return inputs() + node_->outputs.size(); }
  [[nodiscard]] const Value& value(size_t operand) const {
    return operand < inputs() ? node_->inputs[operand] : node_->outputs[operand - inputs()];
  }
  [[nodiscard]] const std::string& letters(size_t operand) const {
    return operand < inputs() ? signature_.inputs[operand] : signature_.outputs[operand - inputs()];
  }

  /// What a part reads or writes of an operand.
  [[nodiscard]] Value view(size_t operand, const Part& part) const;
  /// The indices of a letter that go with these of one operand.
  [[nodiscard]] Range range_for(size_t operand, char letter, Range own) const;
  /// Adds parts for that range. It takes several where it begins or ends inside a group of heads.
  void add_parts(int slice, char letter, Range range, std::vector<Part>& parts) const;
  /// Whether the part's result is only a term, since the op sums over a letter that it cuts.
  [[nodiscard]] bool gives_term(const Part& part) const;
  /// Of an attention or a recurrence.
  [[nodiscard]] std::optional<Heads> heads() const;

 private:
  [[nodiscard]] bool is_shared_by_group(size_t operand, char letter) const;

  const program::Node* node_;
  const api::OpType* type_ = nullptr;
  spmd::Signature signature_;
};

}  // namespace moemesh::lead
