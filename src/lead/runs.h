// Runs programs on the slices. Each is cut, and sent to the ranks, once.
#pragma once

#include <optional>
#include <span>

#include "api/arguments.h"
#include "lead/slicing.h"
#include "moemesh/program.h"

namespace moemesh::lead {

/// These two do nothing and give nothing, unless the slices hold some of the arguments or will.
bool run(const Program& program, std::span<const Tensor> arguments);
std::optional<Summary> prepare(const Program& program, std::span<const Tensor> arguments);

/// One op on spread weights, whose outputs are all given.
void call(int op_number, api::Arguments arguments);

}  // namespace moemesh::lead
