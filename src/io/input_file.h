#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>

namespace moemesh::io {

static_assert(std::endian::native == std::endian::little, "weights are read in place");

/// A file's bytes. The readers take this rather than a path, so they also work on memory.
struct InputFile {
  std::string path;
  std::string_view bytes;
  std::shared_ptr<const void> owner;

  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(bytes.size()); }
};

/// Maps a regular file read-only. Refuses an empty file and a Git LFS pointer, and names them.
InputFile map_file(const std::string& path);

/// Throws: the file ends inside `what`.
[[noreturn]] void fail_truncated(const InputFile& file, std::string_view what);

/// Throws: the file is no `kind` of file. Says what it is instead, where that can be told.
[[noreturn]] void fail_wrong_kind(const InputFile& file, std::string_view kind);

/// Reads a header from front to back, and never past the end of the file or the header limit.
class HeaderReader {
 public:
  explicit HeaderReader(const InputFile& file) : file_(file) {}

  [[nodiscard]] const InputFile& file() const { return file_; }
  [[nodiscard]] int64_t position() const { return position_; }

  std::string_view take(uint64_t count);

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

 private:
  const InputFile& file_;
  int64_t position_ = 0;
};

}  // namespace moemesh::io
