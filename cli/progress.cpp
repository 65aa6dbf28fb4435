#include "progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace moemesh::cli {
namespace {

constexpr double kTerminalPeriod = 0.2;
constexpr double kLogPeriod = 3;
constexpr const char* kEraseLine = "\r\033[K";

}  // namespace

Progress::Progress(std::string activity)
    : activity_(std::move(activity)),
      terminal_(isatty(STDERR_FILENO) != 0),
      next_report_(terminal_ ? kTerminalPeriod : kLogPeriod) {}

Progress::~Progress() {
  if (shown_ && terminal_) std::fputs(kEraseLine, stderr);
}

void Progress::update(int64_t done, int64_t total) {
  if (clock_.seconds() < next_report_) return;
  next_report_ = clock_.seconds() + (terminal_ ? kTerminalPeriod : kLogPeriod);
  shown_ = true;
  const int64_t percent = std::min<int64_t>(100, 100 * done / std::max<int64_t>(total, 1));
  fmt::print(stderr, "{}{}: {}%{}", terminal_ ? kEraseLine : "", activity_, percent,
             terminal_ ? "" : "\n");
}

}  // namespace moemesh::cli
