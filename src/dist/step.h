// Calls that several ranks make together.
#pragma once

#include <string_view>
#include <vector>

#include "dist/header.h"

namespace moemesh::dist {

class World;

/// Counts one call among `ranks` while it lives. Steps nest. One outside `ranks` does nothing,
/// and neither does one that is recorded: a program is one step when it runs.
class Step {
 public:
  Step(const std::vector<int>& ranks, std::string_view op);
  ~Step();
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  /// Tells the other ranks of the current exception, unless an inner step has.
  void report() const;

 private:
  const std::vector<int>& ranks_;
  std::string_view op_;
  World* world_ = nullptr;
};

/// What tells other ranks of the exception that is being handled in `op`.
Header header_of_current_exception(std::string_view op);

/// Returns work(). If that throws here, the other ranks throw when they next wait for this one.
/// Every collective runs inside such a call, which itself sends nothing unless it fails.
template <class Work>
auto in_step(const std::vector<int>& ranks, std::string_view op, const Work& work) {
  const Step step(ranks, op);
  try {
    return work();
  } catch (...) {
    step.report();
    throw;
  }
}

}  // namespace moemesh::dist
