#pragma once

#include <string>
#include <utility>
#include <vector>

#include "io/input_file.h"
#include "moemesh/checkpoint.h"

namespace moemesh::io {

/// The tensors of one file, checked to fill its data exactly.
std::vector<TensorInfo> read_safetensors(const InputFile& file);

struct ShardEntry {
  std::string tensor;
  std::string file;  // a relative path that stays inside the index's folder
};

/// The weight_map of model.safetensors.index.json.
std::vector<ShardEntry> read_shard_index(const InputFile& file);

}  // namespace moemesh::io
