#include "io/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>

#include "core/mapped_file.h"
#include "core/memory.h"
#include "core/views.h"
#include "io/descriptor.h"
#include "io/file_limits.h"
#include "io/messages.h"

namespace moemesh {

bool is_mapped(const Tensor& tensor) {
  if (tensor.is_list()) return std::ranges::any_of(tensor.parts(), is_mapped);
  return std::get_deleter<UnmapFile>(tensor.owner()) != nullptr;
}

bool is_exposed(const Tensor& tensor) { return is_exposed(tensor.owner()); }

void drop_pages(const Tensor& tensor) {
  if (tensor.is_list()) {
    for (const Tensor& part : tensor.parts()) drop_pages(part);
  }
  for_each_side(tensor, drop_pages);
  const UnmapFile* mapping = std::get_deleter<UnmapFile>(tensor.owner());
  if (mapping == nullptr || tensor.numel() == 0) return;

  // One fault maps the pages around it too, up to a huge page, so the margins go as well.
  constexpr int64_t kMargin = int64_t{2} << 20;
  auto* base = static_cast<std::byte*>(const_cast<void*>(tensor.owner().get()));
  const auto [low, high] = spanned_bytes(tensor);
  const int64_t first = tensor.bytes() - base;
  const int64_t begin = std::max<int64_t>(first + low, 0) / kMargin * kMargin;
  const int64_t end = std::min<int64_t>(round_up(first + high, kMargin), mapping->length);
  if (begin < end) madvise(base + begin, static_cast<size_t>(end - begin), MADV_DONTNEED);
}

namespace io {

InputFile map_file(const std::string& path) {
  if (path.find('\0') != std::string::npos) fail_in(path, "a path cannot hold a null byte");
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!descriptor.is_open() || fstat(descriptor.number(), &status) != 0) {
    fail_with_errno(path, "open");
  }
  if (!S_ISREG(status.st_mode)) fail_in<FileError>(path, "is not a regular file");
  if (status.st_size == 0) fail_in(path, "is empty; it may be an incomplete download");

  std::error_code gone;  // Then a copy has only the temporary folder to go to.
  const std::shared_ptr<const void> owner = map_guarded(
      descriptor.number(), printable(path), std::filesystem::canonical(path, gone).parent_path());
  const UnmapFile* mapping = std::get_deleter<UnmapFile>(owner);
  if (mapping == nullptr) {
    if (errno == ENOMEM) throw OutOfMemory(status.st_size, "mapping " + printable(path));
    fail_with_errno(path, "map");
  }
  InputFile file{path, {static_cast<const char*>(owner.get()), mapping->length}, owner};
  if (file.bytes.starts_with("version https://git-lfs")) {
    fail_in(path, "is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`");
  }
  return file;
}

void fail_truncated(const InputFile& file, std::string_view what) {
  fail_in(file.path, "is truncated, as by an incomplete download: its {} bytes end before {} does",
          file.size(), what);
}

void fail_wrong_kind(const InputFile& file, std::string_view kind) {
  using namespace std::string_view_literals;
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kSignatures = {{
      {"\0\0\0\0\0\0\0\0"sv, "it starts with zeros, as an incomplete download may"},
      {"PK\3\4", "it is a zip archive, such as a PyTorch checkpoint or an .npz"},
      {"<!", "it is a web page, as a failed download leaves"},
      {"<html", "it is a web page, as a failed download leaves"},
      {"\x93NUMPY", "it is a NumPy array"},
      {"GGUF", "it is a GGUF file"},
      {"{", "it is JSON"},
  }};
  for (const auto& [signature, what] : kSignatures) {
    if (file.bytes.starts_with(signature)) fail_in(file.path, "is not {}: {}", kind, what);
  }
  fail_in(file.path, "is not {}: it starts with {}", kind, quote(file.bytes.substr(0, 12)));
}

std::string_view HeaderReader::take(uint64_t count) {
  if (count > static_cast<uint64_t>(kMaxHeaderBytes - position_)) {
    fail_in(file_.path, "is damaged, or its header passes the limit of {} bytes", kMaxHeaderBytes);
  }
  if (count > static_cast<uint64_t>(file_.size() - position_)) fail_truncated(file_, "its header");
  const std::string_view taken = file_.bytes.substr(static_cast<size_t>(position_), count);
  position_ += static_cast<int64_t>(count);
  return taken;
}

}  // namespace io
}  // namespace moemesh
