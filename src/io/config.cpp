#include "io/config.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "io/file_limits.h"
#include "io/json.h"
#include "io/messages.h"

namespace moemesh::io {
namespace {

std::string dump_json(const nlohmann::json& value) {
  // A GGUF string may be any bytes.
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Config::Config(std::string path, nlohmann::json object)
    : path_(std::move(path)), object_(std::make_shared<const nlohmann::json>(std::move(object))) {}

std::string Config::to_json() const { return defined() ? dump_json(*object_) : "{}"; }

Config::Entry Config::find(const Keys& keys) const {
  if (!defined()) return {};
  for (const nlohmann::json* place : {overrides_, object_.get()}) {
    if (place == nullptr) continue;
    for (const std::string_view name : keys) {
      std::string key = prefix_ + std::string(name);
      const auto found = place->find(key);
      if (found != place->end() && !found->is_null()) return {std::move(key), &*found};
    }
  }
  return {};
}

Config::Entry Config::find_single(const Keys& keys) const {
  Entry entry = find(keys);
  if (layer_ < 0 || entry.value == nullptr || !entry.value->is_array()) return entry;
  if (layer_ >= std::ssize(*entry.value)) {
    fail_expecting(entry, fmt::format("one value, or a list that reaches layer {}", layer_));
  }
  entry.value = &(*entry.value)[layer_];
  return entry.value->is_null() ? Entry() : entry;
}

void Config::fail_expecting(const Entry& entry, std::string_view expected) const {
  fail_in(path_, "{} must be {}; got {}", quote(entry.key), expected,
          quote(dump_json(*entry.value)));
}

int64_t Config::to_count(const Entry& entry) const {
  const double value = entry.value->is_number() ? entry.value->get<double>() : -1;
  if (!(value >= 0 && value <= std::numeric_limits<int32_t>::max()) || value != std::floor(value)) {
    fail_expecting(entry, "a whole number from 0 to 2147483647");
  }
  return static_cast<int64_t>(value);
}

std::optional<int64_t> Config::count(const Keys& keys) const {
  const Entry entry = find_single(keys);
  if (entry.value == nullptr) return std::nullopt;
  return to_count(entry);
}

std::vector<int64_t> Config::counts(const Keys& keys) const {
  const Entry entry = find(keys);
  std::vector<int64_t> values;
  if (entry.value == nullptr) return values;
  if (!entry.value->is_array()) fail_expecting(entry, "a list");
  for (const nlohmann::json& item : *entry.value) values.push_back(to_count({entry.key, &item}));
  return values;
}

std::optional<float> Config::number(const Keys& keys) const {
  const Entry entry = find_single(keys);
  if (entry.value == nullptr) return std::nullopt;
  if (!entry.value->is_number() || std::isnan(entry.value->get<double>())) {
    fail_expecting(entry, "a number");
  }
  const auto value = entry.value->get<double>();
  if (std::abs(value) <= std::numeric_limits<float>::max()) return static_cast<float>(value);
  return std::numeric_limits<float>::infinity() * (value < 0 ? -1.0F : 1.0F);
}

std::optional<bool> Config::flag(const Keys& keys) const {
  const Entry entry = find_single(keys);
  if (entry.value == nullptr) return std::nullopt;
  if (entry.value->is_boolean()) return entry.value->get<bool>();
  if (*entry.value != 0 && *entry.value != 1) fail_expecting(entry, "true or false");
  return *entry.value == 1;
}

std::optional<std::string> Config::text(const Keys& keys) const {
  const Entry entry = find_single(keys);
  if (entry.value == nullptr) return std::nullopt;
  if (!entry.value->is_string()) fail_expecting(entry, "a string");
  return entry.value->get<std::string>();
}

std::vector<std::string> Config::texts(const Keys& keys) const {
  const Entry entry = find(keys);
  if (entry.value == nullptr) return {};
  const auto is_string = [](const nlohmann::json& item) { return item.is_string(); };
  if (!entry.value->is_array() ||
      !std::all_of(entry.value->begin(), entry.value->end(), is_string)) {
    fail_expecting(entry, "a list of strings");
  }
  return entry.value->get<std::vector<std::string>>();
}

bool Config::is_null(std::string_view key) const {
  return defined() && object_->contains(prefix_ + std::string(key)) && find({key}).value == nullptr;
}

Config Config::nested(const nlohmann::json& object) const {
  Config config;
  config.path_ = path_;
  config.object_ = {object_, &object};
  return config;
}

Config Config::child(const Keys& keys) const {
  const Entry entry = find(keys);
  if (entry.value == nullptr) return {};
  if (!entry.value->is_object()) fail_expecting(entry, "an object");
  return nested(*entry.value);
}

std::vector<Config> Config::children() const {
  std::vector<Config> configs;
  if (!defined()) return configs;
  for (const nlohmann::json& value : *object_) {
    if (value.is_object()) configs.push_back(nested(value));
  }
  return configs;
}

Config Config::below(std::string prefix) const {
  Config config = *this;
  config.prefix_ = std::move(prefix);
  return config;
}

Config Config::at_layer(int layer) const {
  Config config = *this;
  config.layer_ = layer;
  const Config layers = child({"per_layer_config"});
  if (!layers.defined()) return config;
  for (const auto& item : layers.object().items()) {
    const std::string& key = item.key();
    int number = -1;
    std::from_chars(key.data(), key.data() + key.size(), number);
    if (number == layer) config.overrides_ = &item.value();
  }
  return config;
}

Config read_config(const InputFile& file) {
  return {file.path, parse_json_object(file.path, file.bytes,
                                       {.bytes = kMaxConfigBytes,
                                        .values = kMaxConfigValues,
                                        .object_entries = kMaxConfigValues,
                                        .array_items = kMaxConfigValues})};
}

}  // namespace moemesh::io
