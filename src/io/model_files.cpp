#include "io/model_files.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/formats.h"
#include "core/mapped_file.h"
#include "io/file_limits.h"
#include "io/messages.h"

namespace moemesh::io {

void ModelFiles::add(InputFile file, std::vector<TensorInfo> its_tensors) {
  if (std::ssize(tensors) + std::ssize(its_tensors) > kMaxTensorsInModel) {
    fail_in(path, "has more tensors than the limit of {}", kMaxTensorsInModel);
  }
  for (TensorInfo& info : its_tensors) {
    info.file = static_cast<int>(files.size());
    tensors.push_back(std::move(info));
  }
  paths.push_back(file.path);
  files.push_back(std::move(file));
}

void ModelFiles::finish() {
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  const auto twice = std::ranges::adjacent_find(tensors, {}, &TensorInfo::name);
  if (twice != tensors.end()) {
    fail_in(path_of(twice[0]), "tensor {} comes a second time in {}", quote(twice->name),
            printable(path_of(twice[1])));
  }
}

std::vector<TensorInfo>::const_iterator ModelFiles::lower_bound(std::string_view name) const {
  return std::ranges::lower_bound(
      tensors, name, {}, [](const TensorInfo& info) { return std::string_view(info.name); });
}

bool ModelFiles::has_prefix(std::string_view prefix) const {
  const auto first = lower_bound(prefix);
  return first != tensors.end() && first->name.starts_with(prefix);
}

const TensorInfo* ModelFiles::find(std::string_view name) const {
  const auto found = lower_bound(name);
  return found != tensors.end() && found->name == name ? &*found : nullptr;
}

const TensorInfo& ModelFiles::at(std::string_view name) const {
  const TensorInfo* info = find(name);
  if (info == nullptr) {
    fail_in(paths.size() == 1 ? paths.front() : path, "tensor {} is missing", quote(name));
  }
  return *info;
}

Tensor ModelFiles::view(const TensorInfo& info) const {
  const InputFile& file = files.at(static_cast<size_t>(info.file));
  if (!info.supported) {
    std::vector<std::string_view> known;
    for (const Format& format : kFormats) {
      const bool storable = is_gguf ? format.gguf_id >= 0 : !format.safetensors_name.empty();
      if (storable && is_weight_format(format.dtype)) known.push_back(format.name);
    }
    fail_in(file.path, "tensor {} has the unsupported type {}; the supported ones are {}",
            quote(info.name), quote(info.type), fmt::join(known, ", "));
  }
  require_unchanged(file.owner);
  return Tensor::view(file.bytes.data() + info.offset, info.shape, info.dtype, {}, file.owner);
}

std::string ModelFiles::model_type() const {
  return config.text({is_gguf ? "general.architecture" : "model_type"}).value_or("");
}

Config ModelFiles::text_config() const {
  if (is_gguf) return config.below(model_type() + ".");
  Config nested = config.child({"text_config"});
  return nested.defined() ? nested : config;
}

}  // namespace moemesh::io
