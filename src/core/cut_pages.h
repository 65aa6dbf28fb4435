// Reading a mapped page beyond the end of its file raises SIGBUS, which would end the host.
#pragma once

#include <atomic>
#include <cstddef>

namespace moemesh {

/// While it lives, such a read turns the whole of a mapping into zeros instead.
class CutPages {
 public:
  CutPages(void* base, size_t length);
  CutPages(const CutPages&) = delete;
  CutPages& operator=(const CutPages&) = delete;
  ~CutPages();

  [[nodiscard]] bool were_read() const { return range_->was_cut; }

  /// Installs the handler, which none of these needs until a file can be cut under it. Any other
  /// SIGBUS goes to the handler before it.
  static void catch_faults();

  /// A signal handler can take no lock, so these are reused and never freed.
  struct Range {
    std::atomic<bool> is_taken = true;
    std::atomic<std::byte*> base = nullptr;
    std::atomic<size_t> length = 0;
    std::atomic<bool> was_cut = false;
    Range* next = nullptr;
  };

 private:
  Range* range_;
};

}  // namespace moemesh
