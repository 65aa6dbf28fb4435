// Argument checks and tiling for the kernels. Plain C++11 with no call into the toolkit.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../op_kernel/moe_tiling_data.h"
#include "moe_layout.h"
#include "moe_options.h"

namespace moe_ascend {

// Core counts, and the bytes of each core's buffers as the platform reports them, which is without
// the 256 bytes that a mixed kernel loses of UB and of L1.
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

// Integer codes, with a scale for each `size` inputs of an output.
struct GroupFormat {
  int64_t bits, size;
  bool has_zero_points, has_order;
};

struct Quantization {
  GroupFormat gate, up, down;
  Cores cores;
};

struct Experts {
  Matrices gate, up, down;
  bool gated;
  Element type;                      // the Cube's
  const Quantization* quantization;  // if not null, the matrices are the bytes of codes
};

constexpr int64_t kTransferAlignment = 512;  // GM transfers are fastest from such addresses

// What the FFN's activation needs of UB for each row of a step, and once more: gate and up three
// times and the result twice, or their scales and biases twice.
constexpr int64_t kStepRowBytes = int64_t(8) * 4 * kMaxBlockColumns;

// Each of these throws std::invalid_argument, naming the argument at fault. They leave the other
// dtypes and the optional inputs for the operator to fill in.
Plan<MoeRoutingTilingData> plan_routing(const Platform& platform, const Shape& x,
                                        const Shape& w_gate, const RoutingOptions& options);

Plan<MoeExpertFfnTilingData> plan_expert_ffn(const Platform& platform, const Shape& x,
                                             const Shape& expert_ids, const Experts& experts,
                                             const FfnOptions& options);

Plan<MoeCombineTilingData> plan_combine(const Platform& platform, const Shape& terms);

Plan<MoeMatmulTilingData> plan_matmul(const Platform& platform, const Shape& x, const Shape& w,
                                      bool transpose_w);

// The part of plan_expert_ffn that is for quantised weights, and the bytes in a row of those.
void plan_expansion(MoeExpertFfnTilingData& tiling, const Quantization& quantization,
                    int64_t ub_room);
int64_t bytes_of_codes(const std::string& name, int64_t inputs, int64_t bits);

void require_rank(const char* name, const Shape& shape, size_t rank);
void require_shape(const char* name, const Shape& shape, const Shape& expected);
int32_t in_range(const char* name, int64_t value, int64_t low, int64_t high);

// Tiling for one core that computes [m, n] blocks, looping along k. An operand has 1 or 2 bytes.
TCubeTiling make_cube_tiling(const Platform& platform, int32_t m, int32_t n, int32_t k,
                             int64_t operand_bytes = 2);

// Throws unless MatmulImpl with CFG_MDL can run this tiling on the platform.
void validate_cube_tiling(const Platform& platform, const TCubeTiling& tiling,
                          int64_t operand_bytes = 2);

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t align_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

}  // namespace moe_ascend
