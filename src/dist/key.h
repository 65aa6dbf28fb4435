#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "moemesh/placement.h"
#include "moemesh/storage.h"

namespace moemesh::dist {

/// One step of a fingerprint. Changing either argument alone always changes the result.
constexpr uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

/// Values spelt out as bytes: a key for a cache, and a fingerprint that ranks can compare.
class Key {
 public:
  Key() { bytes_.reserve(kUsualBytes); }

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

  Key& operator<<(const Dims& dims) {
    *this << dims.size();
    for (const int64_t size : dims) *this << size;
    return *this;
  }

  Key& operator<<(const Storage& storage) {
    return *this << storage.dtype << storage.layout << storage.scale_dtype
                 << storage.scale_block.rows << storage.scale_block.cols << storage.scale_groups;
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

  /// Not std::hash, which may differ between the ranks' builds.
  [[nodiscard]] uint64_t fingerprint() const {
    uint64_t hash = bytes_.size();
    uint64_t word = 0;
    size_t done = 0;
    for (; done + sizeof word <= bytes_.size(); done += sizeof word) {
      std::memcpy(&word, bytes_.data() + done, sizeof word);
      hash = mix(hash, word);
    }
    for (; done < bytes_.size(); ++done) hash = mix(hash, static_cast<uint8_t>(bytes_[done]));
    return hash;
  }

 private:
  static constexpr size_t kUsualBytes = 768;

  std::string bytes_;
};

}  // namespace moemesh::dist
