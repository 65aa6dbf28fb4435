// Calls that several ranks make together.
#pragma once

#include <string_view>
#include <vector>

namespace moemesh::dist {

class World;

/// Counts one call among `ranks` while it lives. Steps nest. One outside `ranks` does nothing.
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
