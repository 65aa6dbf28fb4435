// One implementation of the MoE layer under test. Each runs in a process of its own, because ggml
// and its fork share symbol names, and so that the harness can freeze those that are waiting.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace bench {

/// A weight [experts, rows, cols] whose rows are copies from a small pool.
struct PooledWeight {
  int64_t rows = 0;
  int64_t cols = 0;
  size_t row_bytes = 0;
  std::vector<std::byte> pool;
  std::vector<int32_t> picks;

  [[nodiscard]] size_t bytes() const { return picks.size() * row_bytes; }
  void write_to(void* destination) const;
  /// The whole weight, in huge pages.
  [[nodiscard]] std::shared_ptr<void> expand() const;
};

struct Problem {
  std::string format;
  int64_t hidden = 0;
  int64_t width = 0;
  int64_t experts = 0;
  int top_k = 0;
  int threads = 0;
  bool repack = false;
  /// The words that set one contender of a program apart from another, such as "exact".
  std::set<std::string> options;
  std::vector<float> router;
  PooledWeight gate;
  PooledWeight up;
  PooledWeight down;
};

using Facts = std::map<std::string, std::string>;

class Contender {
 public:
  virtual ~Contender() = default;

  /// At least "version" and "features", the instruction sets that the code was built for.
  virtual Facts describe() = 0;
  /// The machine's limits, from a contender that can measure them.
  virtual Facts roofline() { return {}; }

  virtual void set_input(const float* x, int64_t tokens) = 0;
  /// Routing, experts and combine. Only this is timed.
  virtual void run() = 0;
  virtual void get_output(float* y) = 0;
};

std::unique_ptr<Contender> make_contender(const Problem& problem);

}  // namespace bench
