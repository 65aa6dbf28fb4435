#include "dist/sketch.h"

namespace moemesh::dist {

void Sketch::add(const Sketch& other, size_t input) {
  // Older arrays fade, so that the allowance cannot grow until it hides a new one.
  constexpr float kMostArrays = 8;
  if (other.arrays == 0) return;
  for (size_t sum = 0; sum < sums.size(); ++sum)
    sums[(sum + input) % sums.size()] += other.sums[sum];
  arrays += other.arrays;
  if (arrays <= kMostArrays) return;
  for (float& sum : sums) sum *= kMostArrays / arrays;
  arrays = kMostArrays;
}

bool Sketch::is_near(const Sketch& other) const {
  constexpr float kAllowance = 0.04F;
  float squares = 0;
  for (size_t sum = 0; sum < sums.size(); ++sum) {
    squares += (sums[sum] - other.sums[sum]) * (sums[sum] - other.sums[sum]);
  }
  return squares <= kAllowance * kAllowance * arrays * other.arrays;
}

}  // namespace moemesh::dist
