#include "os_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

namespace moemesh::llama {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

/// The files of a cgroup's memory controller, which each version names differently.
struct Controller {
  const char *membership, *root, *limits[2], *usage, *cached[2];
};
constexpr Controller kControllers[] = {
    {"0::",
     "/sys/fs/cgroup",
     {"/memory.max", "/memory.high"},
     "/memory.current",
     {"active_file", "inactive_file"}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     {"/memory.limit_in_bytes", "/memory.memsw.limit_in_bytes"},
     "/memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
};

std::optional<int64_t> number_in(const std::string& path) {
  int64_t number = 0;
  return std::ifstream(path) >> number ? std::optional(number) : std::nullopt;
}

/// From a file whose lines begin with a name and a number.
std::optional<int64_t> field_in(const std::string& path, const std::string& name) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word >> number; file.ignore(kUnlimited, '\n')) {
    if (word == name) return number;
  }
  return std::nullopt;
}

int64_t available_in_group(const Controller& controller, const std::string& group) {
  const std::string folder = controller.root + group;
  int64_t limit = kUnlimited;
  for (const char* file : controller.limits) {
    limit = std::min(limit, number_in(folder + file).value_or(kUnlimited));
  }
  int64_t held = number_in(folder + controller.usage).value_or(0);
  for (const char* name : controller.cached) {
    held -= field_in(folder + "/memory.stat", name).value_or(0);
  }
  return limit - std::max<int64_t>(held, 0);
}

uintptr_t page_bytes() { return static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)); }

/// Advice is only about speed, so a refusal, as for locked pages, is no error.
void advise(uintptr_t begin, uintptr_t end, int advice) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

}  // namespace

int64_t available_bytes() {
  int64_t bytes = 1024 * field_in("/proc/meminfo", "MemAvailable:").value_or(0);
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    for (const Controller& controller : kControllers) {
      const size_t path = line.find('/');
      if (path == std::string::npos || !line.substr(0, path).ends_with(controller.membership)) {
        continue;
      }
      for (std::string group = line.substr(path); !group.empty(); group.resize(group.rfind('/'))) {
        bytes = std::min(bytes, available_in_group(controller, group));
      }
      // A container sees its own group as the root.
      bytes = std::min(bytes, available_in_group(controller, ""));
    }
  }
  return bytes;
}

bool is_mapped_file(const void* begin, size_t bytes) {
  auto covered = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t end = covered + bytes;
  std::ifstream maps("/proc/self/maps");
  uintptr_t first = 0;
  uintptr_t last = 0;
  char dash = 0;
  for (std::string rights; covered < end && maps >> std::hex >> first >> dash >> last >> rights;
       maps.ignore(kUnlimited, '\n')) {
    if (first <= covered && covered < last && rights == "r--s") covered = last;
  }
  return covered >= end;
}

void release_pages(const void* begin, size_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t page = page_bytes();
  advise((first + page - 1) / page * page, (first + bytes) / page * page, MADV_DONTNEED);
}

void request_pages(const void* begin, size_t bytes) {
  // Linux cuts each request down to the disk's read-ahead window, which is this by default.
  constexpr uintptr_t kWindowBytes = uintptr_t{128} << 10;
  const auto first = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t end = first + bytes;
  for (uintptr_t at = first / page_bytes() * page_bytes(); at < end; at += kWindowBytes) {
    advise(at, std::min(at + kWindowBytes, end), MADV_WILLNEED);
  }
}

int64_t major_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_majflt;
}

}  // namespace moemesh::llama
