#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/config.h"
#include "io/gguf.h"
#include "io/input_file.h"
#include "moemesh/checkpoint.h"

namespace moemesh::io {

/// Stands for the tensors of an adapter that is in no safetensors file.
inline constexpr std::string_view kUnreadAdapter = "adapter_config.json";

/// What a Checkpoint holds: the files of one model, and one table of all their tensors.
struct ModelFiles {
  std::string path;
  bool is_gguf = false;
  GgufData gguf_data = GgufData::Required;
  Config config;  // undefined for safetensors without a config.json
  std::vector<InputFile> files;
  std::vector<std::string> paths;            // of `files`
  std::vector<TensorInfo> tensors;           // sorted by name, after finish()
  std::vector<std::string> adapter_tensors;  // of a peft adapter in the folder that `path` names

  void add(InputFile file, std::vector<TensorInfo> its_tensors);
  /// Sorts the table, and refuses a name that comes twice.
  void finish();

  /// The first tensor whose name is not before `name`.
  [[nodiscard]] std::vector<TensorInfo>::const_iterator lower_bound(std::string_view name) const;
  [[nodiscard]] bool has_prefix(std::string_view prefix) const;
  /// Null if there is no such tensor.
  [[nodiscard]] const TensorInfo* find(std::string_view name) const;
  [[nodiscard]] const TensorInfo& at(std::string_view name) const;
  [[nodiscard]] const std::string& path_of(const TensorInfo& info) const {
    return paths.at(static_cast<size_t>(info.file));
  }
  [[nodiscard]] Tensor view(const TensorInfo& info) const;

  [[nodiscard]] std::string model_type() const;
  /// The language model's settings: below the architecture in GGUF, and in text_config for a
  /// multimodal model.
  [[nodiscard]] Config text_config() const;
};

/// Finds and maps the files that `path` stands for.
ModelFiles open_model_files(const std::string& path, GgufData gguf_data = GgufData::Required);

}  // namespace moemesh::io
