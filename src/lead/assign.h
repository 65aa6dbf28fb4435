// The pass that shares a program's work among the slices.
//
// The weights that end a block are cut by their roles. From there the pass goes backwards, and each
// op's rule says which part of it gives the bytes that a slice needs, and what that part needs in
// turn. So the heads of an output matrix reach the cache and the rows of q, k and v through any
// views, and what all slices need, such as a norm, each computes for itself.
#pragma once

#include <map>

#include "lead/operation.h"

namespace moemesh::lead {

struct Work {
  std::vector<Part> parts;  ///< None if nothing needs the node.
  /// It touches memory that stays with the caller, so all of rank 0's threads run it once.
  bool is_fixed = false;
  /// The inputs that are terms, which it passes on. Each slice then has one part.
  std::vector<size_t> term_inputs;
  bool gives_terms = false;
  bool are_terms_passed_on = false;
  std::vector<int> needed_by;  ///< The slices that want the sum of its terms.
};

struct Assignment {
  std::vector<Work> work;  ///< for each node
  /// For each space and slice, what must be there at the start.
  std::vector<std::vector<ByteSet>> inputs;
  /// For each of the caller's spaces, the bytes that the program writes.
  std::vector<ByteSet> results;
};

/// Also places the weights and states that are new, and fixes the states that cannot be cut as the
/// program needs. It changes `operands` to match.
Assignment assign(std::span<const Operation> operations, Operands& operands, const Job& job);

}  // namespace moemesh::lead
