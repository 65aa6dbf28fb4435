#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "moemesh/placement.h"

namespace moemesh::dist {

/// Values spelt out as bytes: a key for a cache, and a fingerprint that ranks can compare.
class Key {
 public:
  template <class Value>
  requires std::is_arithmetic_v<Value> || std::is_enum_v<Value> Key& operator<<(Value value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  Key& operator<<(std::string_view text) {
    *this << text.size();
    bytes_.append(text);
    return *this;
  }

  Key& operator<<(const Placement& placement) {
    return *this << placement.kind << placement.dim << placement.granule;
  }

  template <class Value>
  Key& operator<<(const std::optional<Value>& value) {
    return *this << value.has_value() << value.value_or(Value{});
  }

  template <class Value>
  Key& operator<<(const std::vector<Value>& values) {
    *this << values.size();
    for (const Value& value : values) *this << value;
    return *this;
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

  /// FNV-1a, since std::hash may differ between the ranks' builds.
  [[nodiscard]] uint64_t fingerprint() const {
    uint64_t hash = 0xcbf29ce484222325;
    for (const char byte : bytes_) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
    return hash;
  }

 private:
  std::string bytes_;
};

}  // namespace moemesh::dist
