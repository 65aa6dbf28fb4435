#include "moemesh/checkpoint.h"

#include "core/mapped_file.h"
#include "io/gguf.h"
#include "io/model_files.h"

namespace moemesh {

Checkpoint::Checkpoint(std::shared_ptr<const io::ModelFiles> contents)
    : contents_(std::move(contents)) {}

Checkpoint Checkpoint::open(const std::string& path) {
  return Checkpoint(std::make_shared<const io::ModelFiles>(io::open_model_files(path)));
}

const std::string& Checkpoint::path() const { return contents_->path; }

const std::vector<std::string>& Checkpoint::files() const { return contents_->paths; }

std::string_view Checkpoint::container() const {
  return contents_->is_gguf ? "gguf" : "safetensors";
}

std::string Checkpoint::model_type() const { return contents_->model_type(); }

std::string Checkpoint::metadata_json() const {
  if (!contents_->is_gguf) return contents_->config.to_json();
  const io::InputFile& file = contents_->files.front();
  require_unchanged(file.owner);  // Or the reader would call the file damaged.
  std::string json = io::read_gguf(file, io::GgufBulk::Keep).keys.to_json();
  require_unchanged(file.owner);
  return json;
}

const std::vector<TensorInfo>& Checkpoint::tensors() const { return contents_->tensors; }

bool Checkpoint::contains(std::string_view name) const { return contents_->find(name) != nullptr; }

Tensor Checkpoint::tensor(std::string_view name) const {
  return contents_->view(contents_->at(name));
}

}  // namespace moemesh
