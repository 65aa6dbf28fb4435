// The operators' attributes, as their callers and their tiling both see them.
#pragma once

#include <cstdint>
#include <vector>

#include "../op_kernel/moe_enums.h"

namespace moe_ascend {

using Shape = std::vector<int64_t>;

struct RoutingOptions {
  int64_t top_k = 2;
  Score score = Score::kSoftmax;
  bool renormalize = true;
  float scale = 1.0f;
  float epsilon = 0.0f;         // added to the sum that renormalising divides by
  bool transpose_gate = false;  // w_gate is [E, H]
  int64_t groups = 1;
  int64_t top_groups = 1;
  GroupScore group_score = GroupScore::kTop2;
};

struct FfnOptions {
  Activation activation = Activation::kSilu;
  float alpha = 1.0f;
  float clamp = 0.0f;  // 0 for none
  float up_offset = 0.0f;
};

// The FFN's attribute `strides` has these for gate, then for up, then for down. The last two
// lead from one expert to the next.
enum Stride : uint8_t {
  kExpertStride,
  kOutStride,
  kInStride,
  kScalesStride,
  kBiasStride,
  kStridesOfProjection
};

}  // namespace moe_ascend
