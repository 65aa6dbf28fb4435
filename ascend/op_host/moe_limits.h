// The largest sizes that the operators take.
#pragma once

#include <cstdint>

namespace moe_ascend {

constexpr int64_t kMaxRoutedExperts = 1024;
constexpr int64_t kMaxFfnExperts = 2048;
constexpr int64_t kMaxRowLength = 65535;  // the Cube's row pitch is a 16-bit field
// These two keep every index of the kernels in 32 bits.
constexpr int64_t kMaxSlots = int64_t(1) << 24;
constexpr int64_t kMaxCombineColumns = int64_t(1) << 30;

// Of quantised weights. A larger group is several of these with one scale.
constexpr int64_t kMaxGroupSize = 128;
constexpr bool is_group_size(int64_t size) {
  return size == 32 || size == 64 || size == kMaxGroupSize;
}

}  // namespace moe_ascend
