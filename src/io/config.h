#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/input_file.h"

namespace moemesh::io {

/// A model's settings: config.json, an object inside it, or GGUF's keys.
///
/// A getter takes the spellings that a setting has, and reads the first that is there and not
/// null. A value of the wrong type is an error that names the file and the key.
class Config {
 public:
  using Keys = std::vector<std::string_view>;

  /// No settings.
  Config() = default;
  Config(std::string path, nlohmann::json object);

  [[nodiscard]] bool defined() const { return object_ != nullptr; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string to_json() const;
  /// Only of a defined one.
  [[nodiscard]] const nlohmann::json& object() const { return *object_; }

  /// A whole number from 0 to 2^31 - 1.
  [[nodiscard]] std::optional<int64_t> count(const Keys& keys) const;
  /// A list of such numbers; empty if there is none.
  [[nodiscard]] std::vector<int64_t> counts(const Keys& keys) const;
  [[nodiscard]] std::optional<float> number(const Keys& keys) const;
  [[nodiscard]] std::optional<bool> flag(const Keys& keys) const;
  [[nodiscard]] std::optional<std::string> text(const Keys& keys) const;
  [[nodiscard]] std::vector<std::string> texts(const Keys& keys) const;

  [[nodiscard]] bool is_null(std::string_view key) const;

  /// A nested object, undefined if there is none.
  [[nodiscard]] Config child(const Keys& keys) const;
  /// All nested objects.
  [[nodiscard]] std::vector<Config> children() const;
  /// The keys that start with `prefix`, read without it.
  [[nodiscard]] Config below(std::string prefix) const;
  /// One layer's settings: per_layer_config comes first, and a list stands for that layer's item.
  [[nodiscard]] Config at_layer(int layer) const;

 private:
  struct Entry {
    std::string key;
    const nlohmann::json* value = nullptr;
  };

  [[nodiscard]] Entry find(const Keys& keys) const;
  [[nodiscard]] Entry find_single(const Keys& keys) const;
  [[nodiscard]] Config nested(const nlohmann::json& object) const;
  [[nodiscard]] int64_t to_count(const Entry& entry) const;
  [[noreturn]] void fail_expecting(const Entry& entry, std::string_view expected) const;

  std::string path_;
  std::string prefix_;
  int layer_ = -1;
  const nlohmann::json* overrides_ = nullptr;  // inside object_
  std::shared_ptr<const nlohmann::json> object_;
};

Config read_config(const InputFile& file);

}  // namespace moemesh::io
