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
/// Skipped, they cannot be read. Short arrays of numbers are always kept.
enum class GgufBulk : uint8_t { Skip, Keep };

/// Whether a file may end after its header. Its tensors can then be listed, but not viewed.
enum class GgufData : uint8_t { Required, Optional };

bool is_gguf(const InputFile& file);

/// One file's keys and tensors, checked to lie inside it and apart from each other.
GgufHeader read_gguf(const InputFile& file, GgufBulk bulk = GgufBulk::Skip,
                     GgufData data = GgufData::Required);

}  // namespace moemesh::io
