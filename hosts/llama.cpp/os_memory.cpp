#include "os_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

namespace moemesh::llama {
namespace {

/// Calls visit(first address, end) for each shared, read-only mapping, in the order of addresses.
template <class Visit>
void for_each_mapped_file(Visit visit) {
  std::ifstream maps("/proc/self/maps");
  uintptr_t first = 0;
  uintptr_t last = 0;
  char dash = 0;
  for (std::string rights; maps >> std::hex >> first >> dash >> last >> rights;
       maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (rights == "r--s") visit(first, last);
  }
}

uintptr_t page_bytes() { return static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)); }

/// Advice is only about speed, so a refusal, as for locked pages, is no error.
void advise(uintptr_t begin, uintptr_t end, int advice) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

}  // namespace

bool is_mapped_file(const void* begin, size_t bytes) {
  auto covered = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t end = covered + bytes;
  for_each_mapped_file([&](uintptr_t first, uintptr_t last) {
    if (first <= covered && covered < last) covered = last;
  });
  return covered >= end;
}

int64_t mapped_file_bytes() {
  int64_t bytes = 0;
  for_each_mapped_file(
      [&](uintptr_t first, uintptr_t last) { bytes += static_cast<int64_t>(last - first); });
  return bytes;
}

void release_pages(const void* begin, size_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t page = page_bytes();
  advise((first + page - 1) / page * page, (first + bytes) / page * page, MADV_DONTNEED);
}

void request_pages(const void* begin, size_t bytes) {
  // Linux cuts each request down to the disk's read-ahead window, which is this by default.
  constexpr uintptr_t kWindowBytes = uintptr_t{128} << 10;
  const auto first = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t end = first + bytes;
  for (uintptr_t at = first / page_bytes() * page_bytes(); at < end; at += kWindowBytes) {
    advise(at, std::min(at + kWindowBytes, end), MADV_WILLNEED);
  }
}

int64_t major_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_majflt;
}

}  // namespace moemesh::llama
