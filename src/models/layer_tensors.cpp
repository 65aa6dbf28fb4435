#include "models/layer_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "core/formats.h"
#include "io/messages.h"
#include "models/stored_weights.h"
#include "models/weight_pieces.h"

namespace moemesh::io {
namespace {

const LayerNames& names_for(const ModelFiles& model) {
  return model.is_gguf ? gguf_names() : safetensors_names();
}

std::string_view layer_stem(const ModelFiles& model) {
  const Spellings& stems = names_for(model).stems;
  const auto used = std::ranges::find_if(stems, [&](auto stem) { return model.has_prefix(stem); });
  return used == stems.end() ? stems.front() : *used;
}

std::string for_expert(std::string name, int64_t expert) {
  const size_t mark = name.find('#');
  return mark == std::string::npos ? name : name.replace(mark, 1, std::to_string(expert));
}

}  // namespace

void NamedTensor::require_shape(const Shape& expected, std::string_view reason) const {
  const auto fits = [](int64_t size, int64_t wanted) {
    return wanted < 0 ? size > 0 : size == wanted;
  };
  if (std::ranges::equal(tensor.shape(), expected, fits)) return;
  // The files hold a list as single matrices, so those are what a message speaks of.
  const int skipped = tensor.is_list() ? 1 : 0;
  std::vector<std::string> sizes;
  for (auto size = expected.begin() + skipped; size != expected.end(); ++size) {
    sizes.push_back(*size < 0 ? "any" : std::to_string(*size));
  }
  fail_in(path, "tensor {} is {}; expected [{}] from {}", quote(name),
          shape_text({tensor.shape().begin() + skipped, tensor.shape().end()}),
          fmt::join(sizes, ", "), reason);
}

LayerTensors::LayerTensors(const ModelFiles& model, int layer)
    : model_(model),
      names_(names_for(model)),
      prefix_(fmt::format("{}{}.", layer_stem(model), layer)) {}

std::vector<int> LayerTensors::all_layers(const ModelFiles& model) {
  const std::string_view stem = layer_stem(model);
  std::set<int> layers;
  for (auto info = model.lower_bound(stem);
       info != model.tensors.end() && info->name.starts_with(stem); ++info) {
    const std::string_view rest = std::string_view(info->name).substr(stem.size());
    int layer = -1;
    std::from_chars(rest.data(), rest.data() + rest.size(), layer);
    if (layer >= 0) layers.insert(layer);
  }
  return {layers.begin(), layers.end()};
}

std::string LayerTensors::locate(const Spellings& spellings) const {
  for (const std::string_view block : names_.blocks) {
    if (!model_.has_prefix(prefix_ + std::string(block))) continue;
    for (const std::string_view spelling : spellings) {
      std::string name = fmt::format("{}{}{}", prefix_, block, spelling);
      // Expert 1 is tried too, so that a lost expert 0 is reported by its own name.
      for (const int expert : {0, 1}) {
        if (find_weight(model_, for_expert(name, expert)) != nullptr) return name;
      }
    }
  }
  return "";
}

bool LayerTensors::has(const Spellings& spellings) const { return !locate(spellings).empty(); }

bool LayerTensors::is_moe() const { return has(names_.router) || has(names_.experts.down); }

NamedTensor LayerTensors::view(const std::string& name) const {
  Tensor tensor = view_weight(model_, name);
  const TensorInfo& info = *find_weight(model_, name);
  if (!is_weight_format(tensor.dtype())) {
    fail_in(model_.path_of(info), "tensor {} is {}, which is no weight format", quote(info.name),
            quote(info.type));
  }
  used_.insert(name);
  return {std::move(tensor), info.name, model_.path_of(info)};
}

NamedTensor LayerTensors::find(const Spellings& spellings, int64_t experts) const {
  const std::string name = locate(spellings);
  if (name.empty()) return {};
  NamedTensor first = view(for_expert(name, 0));
  if (name.find('#') == std::string::npos) return first;

  std::vector<Tensor> parts = {first.tensor};
  for (int64_t expert = 1; expert < experts; ++expert) {
    const NamedTensor part = view(for_expert(name, expert));
    if (describe(part.tensor) != describe(first.tensor) ||
        part.tensor.scale_block() != first.tensor.scale_block()) {
      fail_in(part.path, "tensor {} is {}, unlike {}, which is {}", quote(part.name),
              describe(part.tensor), quote(first.name), describe(first.tensor));
    }
    parts.push_back(part.tensor);
  }
  if (const TensorInfo* extra = find_weight(model_, for_expert(name, experts))) {
    fail_in(model_.path_of(*extra), "tensor {} is beyond the router's {} experts",
            quote(extra->name), experts);
  }
  first.tensor = Tensor::from_list(std::move(parts));
  return first;
}

NamedTensor LayerTensors::get(const Spellings& spellings, int64_t experts) const {
  NamedTensor found = find(spellings, experts);
  if (found.defined()) return found;
  const auto block = std::ranges::find_if(
      names_.blocks, [&](auto name) { return model_.has_prefix(prefix_ + std::string(name)); });
  std::vector<std::string> tried;
  for (const std::string_view spelling : spellings) {
    const std::string name =
        fmt::format("{}{}{}", prefix_, block == names_.blocks.end() ? "" : *block, spelling);
    tried.push_back(quote(for_expert(name, 0)));
  }
  fail_in(model_.paths.size() == 1 ? model_.paths.front() : model_.path, "tensor {} is missing",
          fmt::join(tried, " or "));
}

NamedTensor LayerTensors::companion(const NamedTensor& weight, std::string_view leaf) const {
  const size_t dot = weight.name.rfind('.');
  const TensorInfo* info = model_.find(fmt::format("{}.{}", weight.name.substr(0, dot), leaf));
  return info == nullptr ? NamedTensor() : stored(*info);
}

NamedTensor LayerTensors::find_stored(const Spellings& spellings) const {
  const TensorInfo* info = model_.find(locate(spellings));
  return info == nullptr ? NamedTensor() : stored(*info);
}

NamedTensor LayerTensors::stored(const TensorInfo& info) const {
  used_.insert(info.name);
  return {model_.view(info), info.name, model_.path_of(info)};
}

}  // namespace moemesh::io
