// Argument checks and tiling for the three operators. Plain C++11 with no call into the toolkit:
// the operator package and the emulator run the same code.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../op_kernel/moe_tiling_data.h"

namespace moe_ascend {

constexpr int64_t kMaxRoutedExperts = 512;
constexpr int64_t kMaxFfnExperts = 2048;
constexpr int64_t kMaxRowLength = 65535;         // the Cube's row pitch is a 16-bit field
constexpr int64_t kMaxSlots = int64_t(1) << 24;  // keeps every index of the kernels in 32 bits

using Shape = std::vector<int64_t>;

// Core counts, and the bytes of each core's buffers as the platform reports them.
struct Platform {
  int32_t cube_cores;
  int32_t vector_cores;
  uint64_t ub;
  uint64_t l1;
  uint64_t l0a;
  uint64_t l0b;
  uint64_t l0c;
};

template <typename TilingData>
struct Plan {
  TilingData tiling;
  uint32_t block_dim;
  uint64_t workspace_bytes;  // without the system's share
};

enum class Score : uint8_t { kSoftmax = 0, kSigmoid = 1 };

struct RoutingOptions {
  int64_t top_k = 2;
  Score score = Score::kSoftmax;
  bool renormalize = true;
  float scale = 1.0f;
  float epsilon = 0.0f;         // added to the sum that renormalising divides by
  bool transpose_gate = false;  // w_gate is [E, H]
};

enum class Schedule : uint8_t {
  kBlocks,
  kTaskPerExpert,  // with 16-token tiles: the baseline that the emulator compares against
};

// Each of these throws std::invalid_argument, naming the operator and the argument at fault.
Plan<MoeRoutingTilingData> plan_routing(const Platform& platform, const Shape& x,
                                        const Shape& w_gate, const RoutingOptions& options);

Plan<MoeExpertFfnTilingData> plan_expert_ffn(const Platform& platform, const Shape& x,
                                             const Shape& expert_ids, const Shape& weights,
                                             const Shape& expert_weights, bool weight_input,
                                             Schedule schedule = Schedule::kBlocks);

Plan<MoeCombineTilingData> plan_combine(const Platform& platform, const Shape& expert_out,
                                        const Shape& expert_ids, const Shape& weights);

void require_shape(const char* op, const char* name, const Shape& shape, const Shape& expected);

// Tiling for one core that computes [m, n] blocks from 16-bit operands, looping along k.
TCubeTiling make_cube_tiling(const Platform& platform, int32_t m, int32_t n, int32_t k);

// Throws unless MatmulImpl with CFG_MDL can run this tiling on the platform.
void validate_cube_tiling(const Platform& platform, const TCubeTiling& tiling);

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t align_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace moe_ascend
