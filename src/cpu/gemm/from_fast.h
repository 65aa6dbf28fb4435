#pragma once

#include <cstddef>

#include "moemesh/dtype.h"

namespace moemesh::cpu {

/// The way back from one row's block in the fast layout to the bytes that its file had.
void restore_block(DType format, const std::byte* fast, std::byte* stored);

}  // namespace moemesh::cpu
