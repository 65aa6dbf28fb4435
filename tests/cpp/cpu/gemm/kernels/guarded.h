#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

namespace moemesh::cpu {

/// Which end of a buffer touches its guard page. Tests run both ways.
enum class Edge : uint8_t { Front, Back };

/// Bytes between two pages that fault on any access.
class Guarded {
 public:
  /// Reads as NaN in every float format, so that unwritten bytes spoil the result.
  static constexpr unsigned char kFill = 0xff;

  Guarded(int64_t size, Edge edge) : size_(size) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t usable = (size + page - 1) / page * page;
    mapped_ = usable + 2 * page;
    mapping_ = mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    std::byte* first = static_cast<std::byte*>(mapping_) + page;
    if (usable != 0 && mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
    std::memset(first, kFill, usable);
    data_ = edge == Edge::Front ? first : first + usable - size;
  }
  template <class T>
  Guarded(const std::vector<T>& values, Edge edge) : Guarded(values.size() * sizeof(T), edge) {
    if (size_ != 0) std::memcpy(data_, values.data(), size_);
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(mapping_, mapped_); }

  template <class T = std::byte>
  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(data_);
  }
  template <class T = std::byte>
  [[nodiscard]] std::vector<T> copy() const {
    return std::vector<T>(data<T>(), data<T>() + size_ / sizeof(T));
  }

 private:
  int64_t size_;
  int64_t mapped_;
  void* mapping_;
  std::byte* data_;
};

}  // namespace moemesh::cpu
