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

/// The arrays hold the tokenizer, tens of megabytes that a layer has no use for.
enum class GgufArrays : uint8_t { Skip, Keep };

bool is_gguf(const InputFile& file);

/// One file's keys and tensors, checked to lie inside it and apart from each other.
GgufHeader read_gguf(const InputFile& file, GgufArrays arrays = GgufArrays::Skip);

}  // namespace moemesh::io
