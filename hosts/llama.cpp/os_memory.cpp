#include "os_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <limits>
#include <new>
#include <string>

namespace moemesh::llama {
namespace {

struct Region {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  std::string rights;
  std::string inode;
};

/// In the order of addresses.
template <class Visit>
void for_each_region(Visit visit) {
  std::ifstream maps("/proc/self/maps");
  Region region;
  char dash = 0;
  for (std::string skipped; maps >> std::hex >> region.begin >> dash >> region.end >>
                            region.rights >> skipped >> skipped >> region.inode;
       maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    visit(region);
  }
}

template <class Predicate>
bool lies_in(const void* begin, size_t bytes, Predicate holds) {
  auto covered = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t end = covered + bytes;
  for_each_region([&](const Region& region) {
    if (region.begin <= covered && covered < region.end && holds(region)) covered = region.end;
  });
  return covered >= end;
}

bool is_file(const Region& region) { return region.rights == "r--s"; }

uintptr_t page_bytes() { return static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)); }

uintptr_t round_up(uintptr_t value, uintptr_t step) { return (value + step - 1) / step * step; }

void* at(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Returns call(address, bytes, arguments...) for the whole pages of a range; 0 if it has none.
template <class Call, class... Arguments>
int on_pages(const void* begin, size_t bytes, Call call, Arguments... arguments) {
  const uintptr_t first = round_up(reinterpret_cast<uintptr_t>(begin), page_bytes());
  const uintptr_t end = (reinterpret_cast<uintptr_t>(begin) + bytes) / page_bytes() * page_bytes();
  return first < end ? call(at(first), end - first, arguments...) : 0;
}

}  // namespace

Mapping mapping_of(const void* begin, size_t bytes) {
  if (lies_in(begin, bytes, is_file)) return Mapping::File;
  const auto is_private = [](const Region& region) {
    return region.rights == "rw-p" && region.inode == "0";
  };
  return lies_in(begin, bytes, is_private) ? Mapping::Private : Mapping::Other;
}

bool is_writable(const void* begin, size_t bytes) {
  return lies_in(begin, bytes, [](const Region& region) { return region.rights[1] == 'w'; });
}

int64_t mapped_file_bytes() {
  int64_t bytes = 0;
  for_each_region([&](const Region& region) {
    if (is_file(region)) bytes += static_cast<int64_t>(region.end - region.begin);
  });
  return bytes;
}

bool is_address_space_limited() {
  return std::ranges::any_of(std::array{RLIMIT_AS, RLIMIT_DATA}, [](auto resource) {
    rlimit limit{};
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  });
}

// Linux has no call that asks. This one does nothing, but is refused for locked pages.
bool is_locked(const void* begin, size_t bytes) {
  return on_pages(begin, bytes, msync, MS_INVALIDATE) != 0 && errno == EBUSY;
}

bool lock_pages(const void* begin, size_t bytes) { return on_pages(begin, bytes, mlock) == 0; }

void unlock_pages(const void* begin, size_t bytes) { on_pages(begin, bytes, munlock); }

void release_pages(const void* begin, size_t bytes) {
  on_pages(begin, bytes, madvise, MADV_DONTNEED);
}

void fill_lazily(void* begin, uint8_t byte, size_t bytes) {
  const bool is_released = byte == 0 && bytes > 2 * page_bytes() &&
                           mapping_of(begin, bytes) == Mapping::Private &&
                           on_pages(begin, bytes, madvise, MADV_DONTNEED) == 0;
  const size_t edge = is_released ? page_bytes() : bytes;
  std::memset(begin, byte, edge);
  if (is_released) std::memset(static_cast<char*>(begin) + bytes - edge, byte, edge);
}

void request_pages(const void* begin, size_t bytes) {
  // Linux cuts each request down to the disk's read-ahead window, which is this by default.
  constexpr uintptr_t kWindowBytes = uintptr_t{128} << 10;
  const auto first = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t end = first + bytes;
  for (uintptr_t next = first / page_bytes() * page_bytes(); next < end; next += kWindowBytes) {
    madvise(at(next), std::min(kWindowBytes, end - next), MADV_WILLNEED);
  }
}

int64_t major_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_majflt;
}

Pages::Pages(size_t bytes) : bytes_(round_up(bytes, page_bytes())) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  const size_t slack = bytes_ >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped =
      mmap(nullptr, bytes_ + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  const auto first = reinterpret_cast<uintptr_t>(mapped);
  const size_t before = slack == 0 ? 0 : round_up(first, slack) - first;
  on_pages(mapped, before, munmap);
  on_pages(at(first + before + bytes_), slack - before, munmap);
  data_ = at(first + before);
  madvise(data_, bytes_, MADV_HUGEPAGE);
}

Pages::~Pages() { munmap(data_, bytes_); }

}  // namespace moemesh::llama
