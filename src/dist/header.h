#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moemesh::dist {

/// What one rank tells another as they meet, or in place of coming.
struct Header {
  enum class Kind : uint64_t { Ready, CallersMistake, Failed, Leaving, Order, RollCall };

  Kind kind = Kind::Leaving;
  uint64_t fingerprint = 0;
  int64_t count = 0;
  // Where the sender stands with the receiver; see World::Peer.
  uint64_t meetings = 0;
  uint64_t outer_call = 0;
  uint64_t position = 0;
  std::array<char, 464> text{};  ///< What the rank is doing, or its error.

  [[nodiscard]] bool is_error() const {
    return kind == Kind::CallersMistake || kind == Kind::Failed;
  }
  void set_text(std::string_view source) { source.copy(text.data(), text.size() - 1); }
};

}  // namespace moemesh::dist
