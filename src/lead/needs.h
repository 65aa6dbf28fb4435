// From the bytes that slices need, or hold, to the indices of an op's letters.
#pragma once

#include "lead/operation.h"

namespace moemesh::lead {

/// For each space, and in it for each slice.
using Needs = std::vector<std::vector<ByteSet>>;

/// The slices that need any of the outputs.
std::vector<int> needers_of(const Operation& op, const Operands& operands, const Needs& needs);

/// Parts that give each of those what it needs: along the first letter that spares some work, or
/// else the whole op on each.
std::vector<Part> parts_by_need(const Operation& op, const Operands& operands, const Needs& needs,
                                std::span<const int> needers);

/// Parts in which each slice works on all that it holds of a state, and on no more. Nothing if no
/// letter follows those shares.
std::optional<std::vector<Part>> parts_by_state(const Operation& op, size_t operand,
                                                const Operands& operands,
                                                std::span<const Share> shares);

/// A part for each share of the weights.
std::vector<Part> parts_by_weights(const Operation& op, size_t operand, const Operands& operands,
                                   std::span<const Share> shares);

}  // namespace moemesh::lead
