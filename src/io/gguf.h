#pragma once

#include <vector>

#include "io/config.h"
#include "io/input_file.h"
#include "moemesh/checkpoint.h"

namespace moemesh::io {

struct GgufHeader {
  Config keys;
  std::vector<TensorInfo> tensors;
};

/// Arrays and long strings hold the tokenizer: tens of megabytes that a layer has no use for.
/// Skipped, they read as null.
enum class GgufBulk : uint8_t { Skip, Keep };

bool is_gguf(const InputFile& file);

/// One file's keys and tensors, checked to lie inside it and apart from each other.
GgufHeader read_gguf(const InputFile& file, GgufBulk bulk = GgufBulk::Skip);

}  // namespace moemesh::io
