// The Cube cores' part of MoeExpertFfn: the three projections, block by block, into the ring.
#pragma once

#include "moe_cube.h"
#include "moe_ffn_blocks.h"

namespace moe_ascend {

template <typename T>
class FfnProjections {
 public:
  __aicore__ inline FfnProjections(const FfnArguments& arguments,
                                   const MoeExpertFfnTilingData& tiling, TPipe& pipe)
      : arguments_(arguments), tiling_(tiling) {
    ring_.init(arguments.workspace, 2 * ring_tile_floats(tiling));
    // The two matmuls share L1 and L0, so the first must End before the second starts.
    gate_up_.SetSubBlockIdx(0);
    gate_up_.Init(&tiling.gate_up, &pipe);
    down_.SetSubBlockIdx(0);
    down_.Init(&tiling.down, &pipe);
  }

  __aicore__ inline void project_gate_and_up() {
    const int32_t hidden = tiling_.hidden;
    const GlobalTensor<T> sorted_x = global_tensor<T>(arguments_.workspace + tiling_.sorted_x_at);
    BlockWalk walk(arguments_, tiling_, tiling_.width);
    for (Block block{}; walk.next(block);) {
      const GlobalTensor<float> slot = ring_.acquire();
      for (int32_t matrix = kGate; matrix <= kUp; ++matrix) {
        gate_up_.SetOrgShape(block.rows, tiling_.width, hidden, hidden, kMaxBlockColumns);
        gate_up_.SetSingleShape(block.rows, block.columns, hidden);
        gate_up_.SetTensorA(sorted_x[row_start(block.row, hidden)], false);
        gate_up_.SetTensorB(weights_of(block, matrix, row_start(block.column, hidden)), true);
        gate_up_.template IterateAll<false>(slot[row_start(matrix, ring_tile_floats(tiling_))], 0);
      }
      ring_.publish();
    }
    gate_up_.End();
  }

  __aicore__ inline void project_down() {
    const int32_t width = tiling_.width;
    const GlobalTensor<T> activations =
        global_tensor<T>(arguments_.workspace + tiling_.activations_at);
    BlockWalk walk(arguments_, tiling_, tiling_.hidden);
    for (Block block{}; walk.next(block);) {
      down_.SetOrgShape(block.rows, tiling_.hidden, width, width, kMaxBlockColumns);
      down_.SetSingleShape(block.rows, block.columns, width);
      down_.SetTensorA(activations[row_start(block.row, width)], false);
      down_.SetTensorB(weights_of(block, kDown, block.column), false);
      down_.template IterateAll<false>(ring_.acquire(), 0);
      ring_.publish();
    }
    down_.End();
    ring_.drain();
  }

 private:
  static constexpr int32_t kGate = 0;
  static constexpr int32_t kUp = 1;
  static constexpr int32_t kDown = 2;

  // Weights that are read once bypass L2, where they would evict the activations and the ring.
  __aicore__ inline GlobalTensor<T> weights_of(const Block& block, int32_t matrix,
                                               int64_t offset) const {
    const int64_t start = (3 * block.expert + matrix) * row_start(tiling_.width, tiling_.hidden);
    GlobalTensor<T> weights = global_tensor<T>(arguments_.expert_weights)[start + offset];
    if (block.only_reader) weights.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
    return weights;
  }

  const FfnArguments& arguments_;
  const MoeExpertFfnTilingData& tiling_;
  TileRing ring_;
  CubeMatmul<T, true> gate_up_;
  CubeMatmul<T, false> down_;
};

}  // namespace moe_ascend
