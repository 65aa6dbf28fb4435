#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "moemesh/tensor.h"

// Small files for the readers, written here without the library's help.
namespace moemesh::samples {

struct Stored {
  std::string name;
  Shape shape;
  std::string type = "F32";  // a safetensors dtype, or Q8_0 or TQ2_0 for GGUF
  std::string bytes = {};    // seeded values of order 0.1 if left empty
};
using Tensors = std::vector<Stored>;

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string safetensors(const Tensors& tensors);
std::string safetensors(const std::string& header, const std::string& data);

std::string gguf_string(std::string_view text);
std::string gguf_key(std::string_view name, uint32_t type, const std::string& value);
std::string gguf(const std::vector<std::string>& keys, const Tensors& tensors);

std::string npy(const std::string& header, const std::string& data);

/// A model of one layer with H = 32 and two experts.
struct Model {
  std::string config;
  Tensors tensors;
};

/// Between them, these have every layout and every way of storing scales.
Model qwen2_moe();
Model deepseek_v3_fp8();
Model kimi_int4();
Model gpt_oss_mxfp4();
Model llama4();
Model nemotron_h();
std::vector<Model> all_models();

std::string gguf_model(std::string_view architecture);

/// A folder that is removed with this object.
class Folder {
 public:
  Folder();
  explicit Folder(const Model& model);
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  [[nodiscard]] const std::string& path() const { return path_; }
  /// Returns the file's path.
  std::string write(const std::string& name, const std::string& bytes) const;

 private:
  std::string path_;
};

}  // namespace moemesh::samples
