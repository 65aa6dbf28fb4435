#include "core/memory.h"

#include <sys/mman.h>

#include <array>
#include <new>

#include "core/check.h"
#include "core/topology.h"

namespace moemesh {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kHugePageBytes = int64_t{2} << 20;
constexpr std::align_val_t kCacheLine{64};

// Below this, malloc's reuse of freed blocks beats faulting in fresh pages for every result.
constexpr int64_t kMappedFromBytes = int64_t{8} << 20;

DeviceMemory*& memory_slot(Backend backend) {
  static std::array<DeviceMemory*, 3> slots{};
  return slots.at(static_cast<size_t>(backend));
}

}  // namespace

OutOfMemory::OutOfMemory(int64_t bytes, std::string_view what) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  fmt::format_to_n(message_.data(), message_.size() - 1,
                   "out of memory: cannot allocate {} bytes ({:.1f} {}) for {}", bytes, amount,
                   kUnits.at(unit), what);
}

OutOfMemory::OutOfMemory(std::string_view function, const OutOfMemory& cause) {
  fmt::format_to_n(message_.data(), message_.size() - 1, "{}: {}", function, cause.what());
}

std::shared_ptr<std::byte> map_pages(int64_t bytes, std::string_view what) {
  const int64_t alignment = bytes < kHugePageBytes ? kPageBytes : kHugePageBytes;
  const auto length = static_cast<size_t>(round_up(bytes, kPageBytes) + alignment);
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw OutOfMemory(bytes, what);  // NOLINT(performance-no-int-to-ptr)
  void* aligned = base;
  size_t space = length;
  std::align(static_cast<size_t>(alignment), static_cast<size_t>(bytes), aligned, space);
#ifdef MADV_HUGEPAGE
  madvise(aligned, static_cast<size_t>(bytes), MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(aligned), [base, length](std::byte*) { munmap(base, length); }};
}

std::shared_ptr<std::byte> map_pages_for(int slice, int64_t bytes, std::string_view what) {
  std::shared_ptr<std::byte> pages = map_pages(bytes, what);
  prefer_slice(slice, pages.get(), bytes);
  return pages;
}

std::shared_ptr<std::byte> allocate_host(int64_t bytes, std::string_view what) {
  if (bytes >= kMappedFromBytes) return map_pages(bytes, what);
  void* memory = ::operator new(static_cast<size_t>(bytes), kCacheLine, std::nothrow);
  if (memory == nullptr) throw OutOfMemory(bytes, what);
  return {static_cast<std::byte*>(memory),
          [](std::byte* block) { ::operator delete(block, kCacheLine); }};
}

void register_device_memory(Backend backend, DeviceMemory& memory) {
  memory_slot(backend) = &memory;
}

DeviceMemory& device_memory(Backend backend) {
  if (memory_slot(backend) == nullptr) {
    fail("device '{}' is not part of this build of moemesh; see docs/ascend.md",
         backend_name(backend));
  }
  return *memory_slot(backend);
}

}  // namespace moemesh
