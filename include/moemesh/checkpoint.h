#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "moemesh/export.h"
#include "moemesh/tensor.h"

namespace moemesh {

namespace io {
struct ModelFiles;
}
struct LayerSpec;

/// One entry of a file's table of tensors.
struct TensorInfo {
  std::string name;  ///< As the file spells it; see printable().
  std::string type;  ///< A dtype_name(), or the file's own name for a type that has no DType.
  Shape shape;       ///< Row-major, for GGUF too.
  int64_t bytes = 0;
  int file = 0;                ///< An index into Checkpoint::files().
  int64_t offset = 0;          ///< From the start of that file.
  bool supported = false;      ///< Whether Checkpoint::tensor() can view it.
  DType dtype = DType::UInt8;  ///< Of that view.
};

/// A model's files, memory-mapped. Opening reads only their headers. Tensors are read-only views
/// that keep their file mapped, so they may outlive the Checkpoint.
class MOEMESH_API Checkpoint {
 public:
  /// Takes a Hugging Face folder, a .safetensors file or a .gguf file; any one shard or split
  /// stands for the whole model. Throws FileError for what is missing, InvalidArgument for what
  /// is damaged.
  static Checkpoint open(const std::string& path);

  [[nodiscard]] const std::string& path() const;
  [[nodiscard]] const std::vector<std::string>& files() const;
  /// "safetensors" or "gguf"
  [[nodiscard]] std::string_view container() const;
  /// The config's model_type or GGUF's general.architecture; empty if there is none.
  [[nodiscard]] std::string model_type() const;
  /// config.json, or GGUF's keys, as one JSON object.
  [[nodiscard]] std::string metadata_json() const;

  /// Sorted by name.
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const;
  [[nodiscard]] bool contains(std::string_view name) const;
  /// A tensor exactly as it is stored.
  [[nodiscard]] Tensor tensor(std::string_view name) const;

  /// The tensors by the names that an unquantised model gives them: codes, their scales and their
  /// zero points count as one, such as "lm_head.weight" or "mlp.experts.down_proj".
  [[nodiscard]] std::vector<std::string> weight_names() const;
  /// One of those, in its stored format and with its scales.
  [[nodiscard]] Tensor weight(std::string_view name) const;
  /// Whether leaving this tensor out changes no result, as with a scale for activations.
  [[nodiscard]] bool is_harmless(std::string_view name) const;

 private:
  friend MOEMESH_API std::vector<int> moe_layers(const Checkpoint& checkpoint);
  friend MOEMESH_API LayerSpec describe_layer(const Checkpoint& checkpoint, int layer);

  explicit Checkpoint(std::shared_ptr<const io::ModelFiles> contents);
  [[nodiscard]] const io::ModelFiles& contents() const { return *contents_; }

  std::shared_ptr<const io::ModelFiles> contents_;
};

/// Whether a tensor views a file that this library mapped. Such a tensor must not be written to.
MOEMESH_API bool is_mapped(const Tensor& tensor);

/// Whether a write to its file would reach a mapped tensor, because the file could not be leased.
/// The library's functions then throw after such a write; your own reads of its memory cannot.
MOEMESH_API bool is_exposed(const Tensor& tensor);

/// Takes a mapped tensor's pages out of resident memory; they come back if it is read again. Does
/// nothing to other tensors. `pack(w, {.on_read = drop_pages})` never holds both copies.
MOEMESH_API void drop_pages(const Tensor& tensor);

/// Text from a file, safe for a terminal: control codes and invalid UTF-8 become \xNN.
MOEMESH_API std::string printable(std::string_view text);

}  // namespace moemesh
