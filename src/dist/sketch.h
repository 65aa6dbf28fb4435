#pragma once

#include <array>
#include <cstddef>

namespace moemesh::dist {

/// A few sums that stand for the floats that went into a value. Ranks on different processors round
/// floats differently, so these are compared by nearness: an array may differ by a few percent.
struct Sketch {
  /// About of length 1 for each array, and then the logarithm of its size.
  std::array<float, 16> sums{};
  float arrays = 0;

  /// Takes in an op's input number `input`.
  void add(const Sketch& other, size_t input);
  [[nodiscard]] bool is_near(const Sketch& other) const;
};

}  // namespace moemesh::dist
