// What the operating system knows of this process's memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moemesh::llama {

enum class Mapping {
  File,     ///< Shared and read-only: nobody changes it through us, and released pages come back.
  Private,  ///< Writable and of no file: released pages are lost.
  Other,
};

Mapping mapping_of(const void* begin, size_t bytes);

bool is_writable(const void* begin, size_t bytes);

/// Of all mapped files together.
int64_t mapped_file_bytes();

/// Whether `ulimit -v` or `ulimit -d` is set. They count released pages too.
bool is_address_space_limited();

/// These four act on the whole pages inside a range.
bool is_locked(const void* begin, size_t bytes);
bool lock_pages(const void* begin, size_t bytes);
void unlock_pages(const void* begin, size_t bytes);
void release_pages(const void* begin, size_t bytes);

/// memset, which gives private pages back instead of writing zeros to them.
void fill_lazily(void* begin, uint8_t byte, size_t bytes);

/// Starts reading a mapped file's pages from the disk, and does not wait.
void request_pages(const void* begin, size_t bytes);

/// How often the process has had to wait for the disk to map a page.
int64_t major_faults();

/// Memory that can be locked apart from all other, and goes back to the system when it is freed.
class Pages {
 public:
  explicit Pages(size_t bytes);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  void* data_;
  size_t bytes_;
};

}  // namespace moemesh::llama
