// Writes files whole or not at all.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "io/descriptor.h"
#include "io/messages.h"
#include "moemesh/files.h"

namespace moemesh {
namespace {

void write_pieces(const io::Descriptor& file, const std::string& path,
                  std::initializer_list<std::string_view> pieces) {
  if (!file.is_open()) io::fail_with_errno(path, "write");
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = write(file.number(), rest.data(), rest.size());
      if (written < 0 && errno != EINTR) io::fail_with_errno(path, "write");
      if (written > 0) rest.remove_prefix(static_cast<size_t>(written));
    }
  }
}

/// Renaming onto a symbolic link would replace the link instead of the file that it names.
std::string follow_links(const std::string& path) {
  constexpr int kMostLinks = 40;
  std::filesystem::path target = path;
  for (int links = 0; links < kMostLinks; ++links) {
    std::error_code is_no_link;
    const std::filesystem::path next = std::filesystem::read_symlink(target, is_no_link);
    if (is_no_link) return target;
    target = target.parent_path() / next;
  }
  errno = ELOOP;
  io::fail_with_errno(path, "write");
}

/// Writing past the limit would end the process by SIGXFSZ.
void require_allowed_size(const std::string& path, std::initializer_list<std::string_view> pieces) {
  rlim_t bytes = 0;
  for (const std::string_view piece : pieces) bytes += piece.size();
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) return;
  errno = EFBIG;
  io::fail_with_errno(path, "write");
}

/// A new file in the folder of `target`, whose name goes to `draft`. A process that was killed may
/// have left drafts there, and in a container the next one has the same id.
io::Descriptor create_draft(const std::string& target, std::string& draft) {
  static std::atomic<int> drafts = 0;
  const std::string folder = target.substr(0, target.rfind('/') + 1);
  for (;;) {
    draft = fmt::format("{}.moemesh-{}-{}.partial", folder, getpid(), drafts++);
    const int number = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (number >= 0 || errno != EEXIST) return io::Descriptor(number);
  }
}

/// Returns whether there is such a file. If so, it can be written.
bool inspect(const std::string& path, struct stat& old) {
  if (path.find('\0') != std::string::npos) io::fail_in(path, "a path cannot hold a null byte");
  if (stat(path.c_str(), &old) != 0) return false;
  errno = EISDIR;
  if (S_ISDIR(old.st_mode) || access(path.c_str(), W_OK) != 0) io::fail_with_errno(path, "write");
  return true;
}

}  // namespace

void require_writable(const std::string& path) {
  struct stat old {};
  if (inspect(path, old) && !S_ISREG(old.st_mode)) return;
  std::string draft;
  if (!create_draft(follow_links(path), draft).is_open()) io::fail_with_errno(path, "write");
  unlink(draft.c_str());
}

void write_file(const std::string& path, std::initializer_list<std::string_view> pieces) {
  struct stat old {};
  const bool exists = inspect(path, old);
  if (exists && !S_ISREG(old.st_mode)) {
    // A pipe or a device must stay what it is.
    return write_pieces(io::Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC)), path, pieces);
  }
  require_allowed_size(path, pieces);
  const std::string target = follow_links(path);
  std::string draft;
  const io::Descriptor file = create_draft(target, draft);
  try {
    write_pieces(file, path, pieces);
    if (exists) fchmod(file.number(), old.st_mode & 0777);
    if (fsync(file.number()) != 0 || std::rename(draft.c_str(), target.c_str()) != 0) {
      io::fail_with_errno(path, "write");
    }
  } catch (...) {
    if (file.is_open()) unlink(draft.c_str());
    throw;
  }
}

}  // namespace moemesh
