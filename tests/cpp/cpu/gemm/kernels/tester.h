#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "cpu/gemm/kernels/guarded.h"
#include "cpu/gemm/selection.h"

namespace moemesh::cpu {

struct SetUnderTest {
  std::string name;
  /// What the set offers; null if this machine cannot run it. A matrix unit's tiles come with the
  /// kernels that they go with.
  std::shared_ptr<const KernelSet> kernels;
  /// Completed from the sets below. Null if this one offers none.
  std::shared_ptr<const SequenceKernels> sequence;
  std::shared_ptr<const AllKernels> below;
  Offers offers;
};

inline void PrintTo(const SetUnderTest& set, std::ostream* out) { *out << set.name; }

/// Each test runs once for each instruction set in the build, and once for each emulated copy.
class Kernels : public testing::TestWithParam<SetUnderTest> {
 protected:
  void SetUp() override;

  static const FormatKernels& kernels_of(DType format, Layout layout = Layout::Packed) {
    const KernelSet& set = *GetParam().kernels;
    return (layout == Layout::Fast ? set.fast : set.formats)[static_cast<size_t>(format)];
  }
};

/// Seeded numbers that are the same on every platform, and quick without optimisation.
class Dice {
 public:
  uint32_t bits() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return state_ >> 32;
  }
  double between(double low, double high) { return low + (high - low) * 0x1p-32 * bits(); }
  double sign() { return bits() % 2 == 0 ? 1 : -1; }

 private:
  uint64_t state_ = 1;
};

/// A share of prefetching that walks through addresses which no kernel may read.
class StrayPrefetch {
 public:
  PrefetchShare share() { return {&cursor_, 1000}; }

 private:
  PrefetchCursor cursor_{.next = 0, .run_end = 200, .run_bytes = 200, .run_stride = 300};
};

/// Whether the values are equal, with the sign of zero unless `any_zero`. Any NaN equals any other.
testing::AssertionResult same_values(const std::vector<float>& actual,
                                     const std::vector<float>& expected, bool any_zero = false);

}  // namespace moemesh::cpu
