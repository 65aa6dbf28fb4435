#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace moemesh::cli {

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Reports long work on standard error: one line that is rewritten on a terminal, and a line every
/// few seconds in a log. Short work prints nothing.
class Progress {
 public:
  explicit Progress(std::string activity);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void update(int64_t done, int64_t total);

 private:
  std::string activity_;
  bool terminal_;
  bool shown_ = false;
  double next_report_;
  Stopwatch clock_;
};

}  // namespace moemesh::cli
