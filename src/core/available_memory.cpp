// How much memory the operating system would still give this process.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "core/memory.h"
#include "moemesh/runtime.h"

namespace moemesh {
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

/// What `ulimit -v` and `ulimit -d` leave.
int64_t available_address_space() {
  int64_t all_pages = 0;
  int64_t data_pages = 0;
  int64_t skipped = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> skipped >> skipped >> skipped >> skipped >>
      data_pages;
  const auto left = [](auto resource, int64_t pages) {
    rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(resource, &limit);
    return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, kUnlimited)) -
           pages * sysconf(_SC_PAGESIZE);
  };
  return std::min(left(RLIMIT_AS, all_pages), left(RLIMIT_DATA, data_pages));
}

}  // namespace

int64_t available_on_host() {
  return 1024 * field_in("/proc/meminfo", "MemAvailable:").value_or(0);
}

int64_t available_memory() {
  int64_t bytes = std::min(available_on_host(), available_address_space());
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

}  // namespace moemesh
