#include "core/memory.h"

#include <sys/mman.h>

#include <array>
#include <new>

#include "core/check.h"

namespace moemesh {
namespace {

constexpr int64_t kPageBytes = 4096;
constexpr int64_t kHugePageBytes = int64_t{2} << 20;
constexpr std::align_val_t kCacheLine{64};

// Below this, malloc's reuse of freed blocks beats faulting in fresh pages for every result.
constexpr int64_t kMappedFromBytes = int64_t{8} << 20;

std::shared_ptr<std::byte> map_huge_pages(int64_t bytes) {
  const auto length = static_cast<size_t>(round_up(bytes, kPageBytes) + kHugePageBytes);
  void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  void* aligned = base;
  size_t space = length;
  std::align(kHugePageBytes, static_cast<size_t>(bytes), aligned, space);
#ifdef MADV_HUGEPAGE
  madvise(aligned, static_cast<size_t>(bytes), MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(aligned), [base, length](std::byte*) { munmap(base, length); }};
}

DeviceMemory*& memory_slot(Backend backend) {
  static std::array<DeviceMemory*, 3> slots{};
  return slots.at(static_cast<size_t>(backend));
}

}  // namespace

std::shared_ptr<std::byte> allocate_host(int64_t bytes) {
  if (bytes >= kMappedFromBytes) return map_huge_pages(bytes);
  return {static_cast<std::byte*>(::operator new(static_cast<size_t>(bytes), kCacheLine)),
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
