#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace moemesh::io {

struct JsonLimits {
  int64_t bytes;
  int64_t values;          // in the whole text
  int64_t object_entries;  // in one object
  int64_t array_items;     // in one array
  // What a refusal calls those two.
  const char* entries_name = "entries";
  const char* items_name = "items in a list";
  /// Of different strings that the objects at the second level map to; 0 for any number.
  int64_t file_names = 0;
};

/// Parses a JSON object as Python writes and reads them: with a byte-order mark, Infinity and NaN.
/// Infinity becomes the largest double, and NaN the string "NaN". Text past the limits is refused
/// before anything is built from it.
nlohmann::json parse_json_object(std::string_view path, std::string_view text,
                                 const JsonLimits& limits);

}  // namespace moemesh::io
