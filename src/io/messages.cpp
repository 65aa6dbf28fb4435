#include "io/messages.h"

#include <array>
#include <cerrno>
#include <system_error>

namespace moemesh {
namespace {

/// The bytes of the first character if it is valid UTF-8 and harmless on a terminal, else 0.
size_t harmless_character_bytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const size_t length = lead < 0xc0 || lead > 0xf4 ? 0 : 2 + (lead >= 0xe0) + (lead >= 0xf0);
  if (length == 0 || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  // Two-byte characters start above the C1 control codes.
  constexpr std::array<uint32_t, 5> kLeastCode = {0, 0, 0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return code < kLeastCode.at(length) || code > 0x10ffff || surrogate || reorders ? 0 : length;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = harmless_character_bytes(text);
    if (length == 0) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    }
    result += text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

namespace io {

std::string quote(std::string_view name) {
  constexpr size_t kLongest = 200;
  return fmt::format("'{}{}'", printable(name.substr(0, kLongest)),
                     name.size() > kLongest ? "..." : "");
}

void fail_with_errno(std::string_view path, std::string_view action) {
  const std::string reason = std::generic_category().message(errno);
  fail_in<FileError>(path, "cannot {}: {}", action, reason);
}

}  // namespace io
}  // namespace moemesh
