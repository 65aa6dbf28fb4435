#include "c_api/count_allocations.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<int64_t> allocation_count{0};

void* counted(size_t bytes, std::align_val_t alignment) noexcept {
  ++allocation_count;
  void* memory = nullptr;
  const auto boundary = std::max(static_cast<size_t>(alignment), alignof(std::max_align_t));
  return posix_memalign(&memory, boundary, bytes) == 0 ? memory : nullptr;
}

}  // namespace

int64_t moemesh::test::allocations() { return allocation_count; }

void* operator new(size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  return counted(bytes, alignment);
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return counted(bytes, {}); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  if (void* memory = counted(bytes, alignment)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes) { return operator new (bytes, std::align_val_t{}); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }
