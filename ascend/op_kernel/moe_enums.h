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

// Which cores multiply quantised weights. MoemeshQuantFfn's attribute numbers them in this order.
enum class Cores : uint8_t { kByTokens, kCube, kVector };

// How a matrix lies in memory: as [out, in]; as [in, out]; as [in, out] in alternate columns,
// gate's first and up's second; or as [out / 32, in, 32], the format FRACTAL_NZ of int8 [in, out].
enum class Order : uint8_t { kByRow, kByColumn, kInterleaved, kFractal, kUnreadable };
constexpr int32_t kStripColumns = 32;  // of kFractal

// What a slot gives whose id is neither an expert's nor -1. A kernel cannot raise an error.
enum class BadIds : uint8_t { kSkipped, kGiveNan };

}  // namespace moe_ascend
