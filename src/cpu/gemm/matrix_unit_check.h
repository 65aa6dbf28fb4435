#pragma once

#include "cpu/gemm/selection.h"

namespace moemesh::cpu {

/// Runs each tile of a matrix unit once, beside the kernels that it would replace.
bool matrix_unit_agrees(const AllKernels& with, const AllKernels& without);

}  // namespace moemesh::cpu
