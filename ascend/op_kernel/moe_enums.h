// Choices that callers, the tiling and the kernels all name.
#pragma once

#include <cstdint>

namespace moe_ascend {

// Only the Cube's operand type is compiled into a kernel. Other types arrive in the tiling data.
enum class Element : uint8_t { kFloat16, kBfloat16, kFloat32, kInt8 };

// The operators' attributes number these three in this order.
enum class Score : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };
enum class GroupScore : uint8_t { kTop2, kMax };
enum class Activation : uint8_t { kSilu, kGeluTanh, kRelu2, kCappedSilu, kSitu };

// How a matrix lies in memory: as [out, in], as [in, out], or as [in, out] in alternate columns,
// gate's first and up's second.
enum class Order : uint8_t { kByRow, kByColumn, kInterleaved, kUnreadable };

// What a slot gives whose id is neither an expert's nor -1. A kernel cannot raise an error.
enum class BadIds : uint8_t { kSkipped, kGiveNan };

}  // namespace moe_ascend
