#include "io/json.h"

#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "io/file_limits.h"
#include "io/messages.h"

namespace moemesh::io {
namespace {

/// The position of the quote that closes the string opened at `open`, or the end of the text.
size_t end_of_json_string(std::string_view text, size_t open) {
  size_t at = open + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

/// One pass that builds nothing. Syntax is left to the parser. Returns whether the text may
/// hold Infinity or NaN.
bool check_json_limits(std::string_view path, std::string_view text, const JsonLimits& limits) {
  const auto require = [&](int64_t count, int64_t limit, const char* what, std::string_view key) {
    if (count <= limit) return;
    fail_in(path, "passes the limit of {} {}{}", limit, what,
            key.empty() ? "" : " at " + quote(key));
  };
  require(std::ssize(text), limits.bytes, "bytes", {});

  struct Container {
    bool is_array;
    int64_t items;
  };
  std::array<Container, kMaxNesting + 1> open{};
  int64_t depth = 0;
  int64_t values = 0;
  std::string_view top_key;
  bool has_words = false;
  bool follows_colon = false;
  std::set<std::string_view> file_names;
  for (size_t at = 0; at < text.size(); ++at) {
    const char mark = text[at];
    if (mark == '"') {
      const size_t end = end_of_json_string(text, at);
      if (depth == 1) top_key = text.substr(at + 1, end - at - 1);
      if (limits.file_names > 0 && depth == 2 && follows_colon) {
        file_names.insert(text.substr(at, end - at));
        require(std::ssize(file_names), limits.file_names, "files", {});
      }
      at = end;
    } else if (mark == '{' || mark == '[') {
      require(++depth, kMaxNesting, "levels of nesting", top_key);
      require(++values, limits.values, "values", {});
      open.at(depth) = {.is_array = mark == '[', .items = 1};
    } else if (mark == '}' || mark == ']') {
      depth = std::max<int64_t>(depth - 1, 0);
    } else if (mark == ',') {
      auto& [is_array, items] = open.at(depth);
      require(++items, is_array ? limits.array_items : limits.object_entries,
              is_array ? limits.items_name : limits.entries_name, top_key);
      require(++values, limits.values, "values", {});
    } else if (mark == 'I' || mark == 'N') {
      has_words = true;
    }
    if (mark > ' ') follows_colon = mark == ':';
  }
  return has_words;
}

std::string replace_non_finite(std::string_view text) {
  std::string strict;
  while (!text.empty()) {
    size_t length = text.front() == '"' ? end_of_json_string(text, 0) + 1 : 1;
    if (text.starts_with("Infinity")) {
      strict += "1.7976931348623157e308";
      length = 8;
    } else if (text.starts_with("NaN")) {
      strict += "\"NaN\"";
      length = 3;
    } else {
      strict += text.substr(0, length);
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return strict;
}

}  // namespace

nlohmann::json parse_json_object(std::string_view path, std::string_view text,
                                 const JsonLimits& limits) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail_in(path, "is UTF-16; save it as UTF-8");
  }
  std::string strict;
  if (check_json_limits(path, text, limits)) {
    strict = replace_non_finite(text);
    text = strict;
  }
  nlohmann::json root;
  try {
    root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    // The reason follows an id in brackets, and may quote any amount of the file.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find(' ') + 1, 200);
    const bool cut_short = reason.find("end of input") != std::string_view::npos ||
                           reason.find("missing closing quote") != std::string_view::npos;
    fail_in(path, "holds {}: {}",
            cut_short ? "truncated JSON, as an incomplete download would" : "invalid JSON",
            printable(reason));
  }
  if (!root.is_object()) fail_in(path, "must hold a JSON object; got {}", root.type_name());
  return root;
}

}  // namespace moemesh::io
