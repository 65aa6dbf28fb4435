// How much memory packed weights may add to what llama.cpp would need alone.
#pragma once

#include <cstdint>

namespace moemesh::llama {

/// A mapped file can be paged out, and its packed form cannot. So `auto` packs until a quarter of
/// the memory is left, and gives memory back when only an eighth is.
class MemoryBudget {
 public:
  /// `reserved` bytes count as available, but the host is about to use them.
  [[nodiscard]] bool has_room_for(int64_t bytes, int64_t reserved);

  /// What should be given back before the host takes `bytes` more.
  [[nodiscard]] int64_t excess(int64_t bytes);

  /// True once, when there is clearly more memory than when it last ran short.
  [[nodiscard]] bool has_grown();

  void add(int64_t bytes) { added_ += bytes; }
  [[nodiscard]] int64_t added() const { return added_; }

 private:
  int64_t added_ = 0;
  int64_t total_when_short_ = -1;
};

}  // namespace moemesh::llama
