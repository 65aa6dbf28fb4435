#include "models/accounting.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "core/formats.h"
#include "io/messages.h"
#include "models/known_names.h"
#include "models/quantization_config.h"
#include "models/weight_pieces.h"

namespace moemesh {
namespace io {
namespace {

template <class Test>
bool any_word(std::string_view text, char separator, Test test) {
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(separator, begin), text.size());
    if (end > begin && test(text.substr(begin, end - begin))) return true;
  }
  return false;
}

bool is_listed(std::string_view name, std::string_view list) {
  return any_word(list, ' ', [&](std::string_view word) {
    if (word.ends_with('*')) return name.starts_with(word.substr(0, word.size() - 1));
    return word.starts_with('*') ? name.ends_with(word.substr(1)) : name == word;
  });
}

bool is_harmless(const ModelFiles& model, const TensorInfo& info) {
  if (info.bytes == 0 || is_listed(info.name, kHarmlessTensors)) return true;
  // GPTQ's tools give every layer a bias, of zeros if it had none.
  if (!info.name.ends_with(".bias") || !info.supported || model.gguf_data != GgufData::Required) {
    return false;
  }
  const std::span bytes(model.view(info).bytes(), static_cast<size_t>(info.bytes));
  return std::ranges::count(bytes, std::byte{0}) == info.bytes;
}

/// `name` follows the layer's number.
bool is_outside_block(std::string_view name, const Family& family, const LayerNames& names) {
  const std::string_view module = name.substr(0, name.find('.'));
  const auto has_word_of = [&](std::string_view list) {
    return any_word(module, '_', [&](std::string_view word) { return is_listed(word, list); });
  };
  if (has_word_of(kWordsOfTheBlock)) return false;
  return has_word_of(kWordsOfOtherModules) || is_listed(module, kOtherModules) ||
         (family.dense_ffn_beside && std::ranges::count(names.dense_ffn, module) > 0);
}

bool says_nothing(const nlohmann::json& value) {
  if (value.is_array()) return std::all_of(value.begin(), value.end(), says_nothing);
  if (value.is_string()) return value.get_ref<const std::string&>().empty();
  return value.empty() || value == false || value == 0;
}

/// A transform of the weights alone has been applied to the stored values.
bool transforms_at_run_time(const nlohmann::json& value) {
  if (!value.is_structured()) return false;
  const auto place = value.find("location");
  if (place != value.end()) return *place != "weight_input" && *place != "weight_output";
  return std::any_of(value.begin(), value.end(), transforms_at_run_time);
}

void refuse_unknown_settings(const std::string& path, const nlohmann::json& settings) {
  for (const auto& item : settings.items()) {
    const std::string& key = item.key();
    const nlohmann::json& value = item.value();
    if (says_nothing(value) || is_listed(key, kReadSettings) || is_listed(key, kHarmlessSettings) ||
        (key == "transform_config" && value.contains("config_groups") &&
         !transforms_at_run_time(value))) {
      continue;
    }
    if (value.is_object() && key == "config_groups") {
      for (const nlohmann::json& group : value) refuse_unknown_settings(path, group);
    } else if (value.is_object() && (key == "weights" || key == "quantization")) {
      refuse_unknown_settings(path, value);
    } else {
      fail_in(path,
              "the quantization_config has {}, which is not supported; remove it if it does not "
              "change what the weights mean",
              quote(key));
    }
  }
}

void refuse_unknown_gguf_keys(const ModelFiles& model) {
  const std::string own = model.model_type() + ".";
  for (const auto& item : model.config.object().items()) {
    const std::string_view key = item.key();
    const bool is_unknown = key.starts_with(own)
                                ? !is_listed(key.substr(own.size()), kArchitectureKeys)
                                : is_listed(key, kUnsupportedGgufKeys);
    if (is_unknown && !says_nothing(item.value())) {
      fail_in(model.config.path(), "key {} is not supported, and may change the result",
              quote(key));
    }
  }
}

}  // namespace

void refuse_unknown_keys(const ModelFiles& model) {
  if (model.is_gguf) return refuse_unknown_gguf_keys(model);
  const Config config = quantization_config(model);
  if (!config.defined()) return;
  const auto method = config.text({"quant_method"});
  if (method && !is_listed(*method, kQuantMethods)) {
    fail_in(config.path(), "the quant_method {} is not supported; those are: {}", quote(*method),
            kQuantMethods);
  }
  refuse_unknown_settings(config.path(), config.object());
}

void refuse_unused_tensors(const ModelFiles& model, const Family& family,
                           const LayerTensors& tensors) {
  std::set<const TensorInfo*> used;
  for (const std::string& name : tensors.used()) {
    const WeightPieces pieces(model, name);
    used.insert(pieces.codes);
    // Scales beside floats are not applied, so they stay unused.
    if (model.is_gguf || is_float(pieces.codes->dtype)) continue;
    for (const TensorInfo* piece : pieces.all()) used.insert(piece);
  }
  const std::string& prefix = tensors.prefix();
  for (auto info = model.lower_bound(prefix);
       info != model.tensors.end() && info->name.starts_with(prefix); ++info) {
    const std::string_view name = std::string_view(info->name).substr(prefix.size());
    if (used.contains(&*info) || is_outside_block(name, family, tensors.names()) ||
        is_harmless(model, *info)) {
      continue;
    }
    fail_in(model.path_of(*info),
            "tensor {} is not supported in this model family, and may change the result",
            quote(info->name));
  }
}

std::string adapter_tensor_in(const ModelFiles& model, const Family& family,
                              const LayerTensors& tensors) {
  const std::string& prefix = tensors.prefix();
  // peft puts its own words in front, and uses transformers' names where the files have others.
  const std::string layer = "layers" + prefix.substr(prefix.rfind('.', prefix.size() - 2));
  for (const std::string& name : model.adapter_tensors) {
    const size_t at = name.find(layer);
    if (name == kUnreadAdapter ||
        (at != std::string::npos &&
         !is_outside_block(name.substr(at + layer.size()), family, tensors.names()))) {
      return name;
    }
  }
  return "";
}

}  // namespace io

bool Checkpoint::is_harmless(std::string_view name) const {
  const TensorInfo* info = contents_->find(name);
  return info != nullptr && io::is_harmless(*contents_, *info);
}

}  // namespace moemesh
