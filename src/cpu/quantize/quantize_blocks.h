#pragma once

#include <cstdint>

#include "moemesh/dtype.h"

namespace moemesh::cpu {

/// Rounds one block of finite values. Only a format that keeps its scales apart writes `scale`.
using BlockEncoder = void (*)(const float* values, uint8_t* block, uint8_t* scale);

/// Null for a format that has no blocks.
BlockEncoder block_encoder(DType format);

}  // namespace moemesh::cpu
