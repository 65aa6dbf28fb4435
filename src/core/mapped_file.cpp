#include "core/mapped_file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <map>
#include <mutex>
#include <vector>

#include "core/check.h"
#include "core/cut_pages.h"
#include "core/memory.h"
#include "core/start_thread.h"
#include "core/views.h"

namespace moemesh {
namespace {

// It goes to one thread of ours, and would be ignored anywhere else.
constexpr int kLeaseSignal = SIGURG;

bool copy_contents(int source, int target, off_t length) {
  if (ioctl(target, FICLONE, source) == 0) return true;
  off_t done = 0;
  while (done < length) {
    if (sendfile(target, source, &done, static_cast<size_t>(length - done)) <= 0) return false;
  }
  return true;
}

/// What keeps one mapping's bytes, or knows that they are lost.
class GuardedFile {
 public:
  GuardedFile(int descriptor, std::string name, std::filesystem::path folder)
      : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)),
        name_(std::move(name)),
        folder_(std::move(folder)) {}
  GuardedFile(const GuardedFile&) = delete;
  GuardedFile& operator=(const GuardedFile&) = delete;

  ~GuardedFile() {
    // A forked child would keep the lease, and nobody to answer for it.
    if (state_ == State::Leased) fcntl(descriptor_, F_SETLEASE, F_UNLCK);
    if (descriptor_ >= 0) close(descriptor_);
  }

  /// Null if it fails. The thread `watcher` hears of a writer.
  void* map(pid_t watcher) {
    const f_owner_ex owner = {.type = F_OWNER_TID, .pid = watcher};
    const bool is_leased = fcntl(descriptor_, F_SETSIG, kLeaseSignal) == 0 &&
                           fcntl(descriptor_, F_SETOWN_EX, &owner) == 0 &&
                           fcntl(descriptor_, F_SETLEASE, F_RDLCK) == 0;
    if (!is_leased) expose();
    if (descriptor_ < 0 || fstat(descriptor_, &status_) != 0) return nullptr;
    base_ = mmap(nullptr, length(), PROT_READ, MAP_PRIVATE, descriptor_, 0);
    if (base_ == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
    cut_pages_.emplace(base_, length());
    return base_;
  }

  [[nodiscard]] size_t length() const { return static_cast<size_t>(status_.st_size); }

  [[nodiscard]] bool is_leased_as(const struct stat& file) const {
    return file.st_dev == status_.st_dev && file.st_ino == status_.st_ino &&
           state_ == State::Leased && !has_writer();
  }

  /// In a forked child, the lease is the parent's.
  void lose_lease() {
    if (state_ == State::Leased) expose();
  }

  /// If a writer waits, moves the mapping to a copy and lets the writer go on.
  void answer_writer() {
    if (state_ != State::Leased || !has_writer()) return;
    const std::lock_guard lock(answering_);
    if (state_ != State::Leased) return;
    CutPages::catch_faults();
    std::error_code ignored;
    const bool moved =
        move_to_copy_in(folder_) || move_to_copy_in(std::filesystem::temp_directory_path(ignored));
    // This fails if the system has tired of waiting for us, and has let the writer in.
    const bool was_held = fcntl(descriptor_, F_SETLEASE, F_UNLCK) == 0;
    state_ = moved && was_held ? State::Copied : State::Exposed;
  }

  [[nodiscard]] bool is_exposed() {
    answer_writer();
    return state_ == State::Exposed;
  }

  void require_unchanged() {
    const bool was_cut = cut_pages_ && cut_pages_->were_read();
    if (!was_cut && (!is_exposed() || looks_the_same())) return;
    fail<FileError>(
        "{}: was overwritten or cut after it was opened, and its old contents could not be kept. "
        "Load it again",
        name_);
  }

 private:
  enum class State : uint8_t { Leased, Copied, Exposed };

  [[nodiscard]] bool has_writer() const { return fcntl(descriptor_, F_GETLEASE) != F_RDLCK; }

  void expose() {
    CutPages::catch_faults();
    state_ = State::Exposed;
  }

  [[nodiscard]] bool looks_the_same() const {
    struct stat now {};
    return fstat(descriptor_, &now) == 0 && now.st_size == status_.st_size &&
           now.st_mtim.tv_sec == status_.st_mtim.tv_sec &&
           now.st_mtim.tv_nsec == status_.st_mtim.tv_nsec;
  }

  /// A file, so that a model need not fit memory, and its pages can still be dropped.
  [[nodiscard]] bool move_to_copy_in(const std::filesystem::path& folder) const {
    const int copy = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (copy < 0) return false;
    const bool moved = copy_contents(descriptor_, copy, status_.st_size) &&
                       mmap(base_, length(), PROT_READ, MAP_PRIVATE | MAP_FIXED, copy, 0) == base_;
    close(copy);
    return moved;
  }

  int descriptor_;
  std::string name_;
  std::filesystem::path folder_;
  struct stat status_ {};
  void* base_ = nullptr;
  std::optional<CutPages> cut_pages_;
  std::atomic<State> state_ = State::Leased;
  std::mutex answering_;
};

std::atomic<int> guarded_count = 0;

/// All of the process's mappings, and the thread that answers their writers.
class GuardedFiles {
 public:
  static GuardedFiles& all() {
    // Never destroyed: its thread runs to the end, and a tensor may outlive any static.
    static auto* const files = new GuardedFiles;
    return *files;
  }

  std::shared_ptr<const void> map(int descriptor, const std::string& name,
                                  const std::filesystem::path& folder) {
    struct stat status {};
    if (fstat(descriptor, &status) != 0) return nullptr;
    // Layers that are loaded one by one then share one mapping, and would need only one copy.
    for (const Held& held : hold_all()) {
      if (held.file->is_leased_as(status)) return held.mapping;
    }
    auto file = std::make_unique<GuardedFile>(descriptor, name, folder);
    void* base = file->map(watcher());
    if (base == nullptr) return nullptr;
    std::shared_ptr<const void> mapping(base, UnmapFile{file->length()});
    GuardedFile& added = *file;
    {
      const std::lock_guard lock(mutex_);
      entries_[base] = {std::move(file), mapping};
      ++guarded_count;
    }
    added.answer_writer();  // The watcher has missed one who came before this.
    return mapping;
  }

  /// Null unless `owner` is one of them. The file lives as long as `owner`.
  GuardedFile* find(const std::shared_ptr<const void>& owner) {
    if (std::get_deleter<UnmapFile>(owner) == nullptr) return nullptr;
    const std::lock_guard lock(mutex_);
    return entries_.at(owner.get()).file.get();
  }

  void forget(const void* base) {
    const std::lock_guard lock(mutex_);
    guarded_count -= static_cast<int>(entries_.erase(base));
  }

 private:
  struct Entry {
    std::unique_ptr<GuardedFile> file;
    std::weak_ptr<const void> mapping;
  };
  struct Held {
    GuardedFile* file;
    std::shared_ptr<const void> mapping;
  };

  GuardedFiles() {
    pthread_atfork([] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); },
                   [] { all().resume_in_child(); });
  }

  void resume_in_child() {
    for (const auto& [base, entry] : entries_) entry.file->lose_lease();
    watcher_ = 0;
    mutex_.unlock();
  }

  std::vector<Held> hold_all() {
    std::vector<Held> held;
    const std::lock_guard lock(mutex_);
    held.reserve(entries_.size());
    for (const auto& [base, entry] : entries_) {
      if (auto mapping = entry.mapping.lock())
        held.push_back({entry.file.get(), std::move(mapping)});
    }
    return held;
  }

  pid_t watcher() {
    const std::lock_guard lock(mutex_);
    if (watcher_ != 0) return watcher_;
    const auto started = std::make_shared<std::promise<pid_t>>();
    std::future<pid_t> id = started->get_future();
    start_thread([this, started] {
      started->set_value(static_cast<pid_t>(syscall(SYS_gettid)));
      watch();
    }).detach();
    return watcher_ = id.get();
  }

  [[noreturn]] void watch() {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, kLeaseSignal);
    for (;;) {
      if (sigwaitinfo(&signals, nullptr) < 0) continue;
      try {
        for (const Held& held : hold_all()) held.file->answer_writer();
      } catch (const std::bad_alloc&) {
        // The next reader answers, or finds that it came too late.
      }
    }
  }

  std::mutex mutex_;
  std::map<const void*, Entry> entries_;
  pid_t watcher_ = 0;
};

/// `checked` is the last mapping that passed: a list's hundreds of parts share a few.
void require_parts_unchanged(const Tensor& tensor, const void*& checked) {
  const auto check = [&](const Tensor& part) { require_parts_unchanged(part, checked); };
  if (tensor.is_list()) {
    for (const Tensor& part : tensor.parts()) check(part);
    return;
  }
  if (tensor.is_distributed()) return;
  for_each_side(tensor, check);
  if (tensor.owner().get() != checked) require_unchanged(tensor.owner());
  checked = tensor.owner().get();
}

}  // namespace

void UnmapFile::operator()(void* base) const {
  GuardedFiles::all().forget(base);
  munmap(base, length);
}

std::shared_ptr<const void> map_guarded(int descriptor, const std::string& name,
                                        const std::filesystem::path& folder) {
  return GuardedFiles::all().map(descriptor, name, folder);
}

bool is_exposed(const std::shared_ptr<const void>& owner) {
  GuardedFile* file = guarded_count == 0 ? nullptr : GuardedFiles::all().find(owner);
  return file != nullptr && file->is_exposed();
}

void require_unchanged(const std::shared_ptr<const void>& owner) {
  if (GuardedFile* file = GuardedFiles::all().find(owner)) file->require_unchanged();
}

void require_unchanged(const Tensor& tensor) {
  const void* checked = nullptr;
  if (guarded_count != 0) require_parts_unchanged(tensor, checked);
}

}  // namespace moemesh
