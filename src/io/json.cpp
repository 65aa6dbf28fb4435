#include "io/json.h"

#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "io/file_limits.h"
#include "io/messages.h"

namespace moemesh::io {
namespace {

/// Hears a text from the parser, builds nothing, and throws where it passes a limit.
class LimitCheck final : public nlohmann::json::json_sax_t {
 public:
  LimitCheck(std::string_view path, const JsonLimits& limits) : path_(path), limits_(limits) {}

  bool null() override { return count_value(); }
  bool boolean(bool /*value*/) override { return count_value(); }
  bool number_integer(int64_t /*value*/) override { return count_value(); }
  bool number_unsigned(uint64_t /*value*/) override { return count_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return count_value();
  }
  bool binary(binary_t& /*value*/) override { return count_value(); }
  bool string(std::string& value) override {
    if (limits_.file_names > 0 && open_.size() == 2 && !open_.back().is_array) {
      file_names_.insert(value);
      require(std::ssize(file_names_), limits_.file_names, "files", {});
    }
    return count_value();
  }
  bool key(std::string& name) override {
    if (open_.size() == 1) top_key_ = name;
    return true;
  }
  bool start_object(size_t /*size*/) override { return enter({.is_array = false}); }
  bool start_array(size_t /*size*/) override { return enter({.is_array = true}); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The reason follows an id in brackets, and may quote any amount of the file.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find(' ') + 1, 200);
    const bool cut_short = reason.find("end of input") != std::string_view::npos ||
                           reason.find("missing closing quote") != std::string_view::npos;
    fail_in(path_, "holds {}: {}",
            cut_short ? "truncated JSON, as an incomplete download would" : "invalid JSON",
            printable(reason));
  }

 private:
  struct Container {
    bool is_array;
    int64_t items = 0;
  };

  void require(int64_t count, int64_t limit, const char* what, std::string_view key) const {
    if (count <= limit) return;
    fail_in(path_, "passes the limit of {} {}{}", limit, what,
            key.empty() ? "" : " at " + quote(key));
  }

  bool count_value() {
    if (open_.empty()) return true;
    auto& [is_array, items] = open_.back();
    require(++items, is_array ? limits_.array_items : limits_.object_entries,
            is_array ? limits_.items_name : limits_.entries_name, top_key_);
    require(++values_, limits_.values, "values", {});
    return true;
  }

  bool enter(Container container) {
    count_value();
    open_.push_back(container);
    require(std::ssize(open_), kMaxNesting, "levels of nesting", top_key_);
    return true;
  }

  bool leave() {
    open_.pop_back();
    return true;
  }

  std::string_view path_;
  JsonLimits limits_;
  std::vector<Container> open_;
  int64_t values_ = 0;
  std::string top_key_;
  std::set<std::string> file_names_;
};

/// The position of the quote that closes the string at the start of `text`, or the text's end.
size_t end_of_json_string(std::string_view text) {
  size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

std::string replace_non_finite(std::string_view text) {
  std::string strict;
  while (!text.empty()) {
    size_t length = text.front() == '"' ? end_of_json_string(text) + 1 : 1;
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
  if (std::ssize(text) > limits.bytes) fail_in(path, "passes the limit of {} bytes", limits.bytes);
  std::string strict;
  if (text.find("Infinity") != std::string_view::npos ||
      text.find("NaN") != std::string_view::npos) {
    strict = replace_non_finite(text);
    text = strict;
  }
  LimitCheck check(path, limits);
  nlohmann::json::sax_parse(text, &check);
  nlohmann::json root = nlohmann::json::parse(text);
  if (!root.is_object()) fail_in(path, "must hold a JSON object; got {}", root.type_name());
  return root;
}

}  // namespace moemesh::io
