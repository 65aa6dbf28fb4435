// The Cube cores' part of the FFN: the three projections, block by block, into the ring.
#pragma once

#include "moe_cube.h"
#include "moe_ffn_blocks.h"

namespace moe_ascend {

template <typename T>
class FfnProjections {
 public:
  __aicore__ inline FfnProjections(const FfnArguments& arguments,
                                   const MoeExpertFfnTilingData& tiling, TileRing& ring,
                                   TPipe& pipe)
      : arguments_(arguments), tiling_(tiling), ring_(ring), pipe_(pipe) {}

  __aicore__ inline void project_gate_and_up() {
    if (tiling_.up.order == Order::kByRow) {
      project_gate_and_up<true>();
    } else {
      project_gate_and_up<false>();
    }
  }

  __aicore__ inline void project_down() {
    if (tiling_.down.order == Order::kByRow) {
      project_down<true>();
    } else {
      project_down<false>();
    }
  }

 private:
  using Sum = typename SumOf<T>::Type;

  // Of interleaved matrices, the two products take the first and the second half of the block's
  // mixed columns, and leave them side by side. The vector cores part them.
  template <bool by_row>
  __aicore__ inline void project_gate_and_up() {
    Multiplier<T, by_row> multiplier(tiling_.first_cube, pipe_);
    const bool interleaved = tiling_.up.order == Order::kInterleaved;
    BlockWalk walk(arguments_, tiling_, tiling_.width);
    for (Block block{}; walk.next(block);) {
      const GlobalTensor<Sum> slot = ring_.acquire<Sum>();
      const Matrix<T> x = rows_of(block, tiling_.sorted_x_at, tiling_.hidden);
      const ProductSize size{block.rows, block.columns, tiling_.hidden};
      const int32_t gate_column = interleaved ? 2 * block.column : block.column;
      const int32_t up_column = interleaved ? gate_column + block.columns - 1 : block.column;
      if (tiling_.gated) {
        multiplier.multiply({slot, kSlotColumns}, x,
                            weights_of(block, arguments_.gate, tiling_.gate, gate_column), size);
      }
      multiplier.multiply({slot[interleaved ? block.columns : kMaxBlockColumns], kSlotColumns}, x,
                          weights_of(block, arguments_.up, tiling_.up, up_column), size);
      ring_.publish();
    }
    multiplier.finish();
  }

  template <bool by_row>
  __aicore__ inline void project_down() {
    Multiplier<T, by_row> multiplier(tiling_.second_cube, pipe_);
    BlockWalk walk(arguments_, tiling_, tiling_.hidden);
    for (Block block{}; walk.next(block);) {
      multiplier.multiply({ring_.acquire<Sum>(), kSlotColumns},
                          rows_of(block, tiling_.activations_at, tiling_.width),
                          weights_of(block, arguments_.down, tiling_.down, block.column),
                          {block.rows, block.columns, tiling_.width});
      ring_.publish();
    }
    multiplier.finish();
  }

  __aicore__ inline Matrix<T> rows_of(const Block& block, uint64_t array_at, int32_t pitch) const {
    return {global_tensor<T>(arguments_.workspace + array_at)[row_start(block.row, pitch)], pitch};
  }

  // Weights that are read once bypass L2, where they would evict the activations and the ring.
  __aicore__ inline static Matrix<T> weights_of(const Block& block,
                                                const ProjectionArguments& arguments,
                                                const ProjectionTiling& tiling, int32_t column) {
    const int64_t first = tiling.start + block.expert * tiling.expert_stride +
                          row_start(column, tiling.order == Order::kByRow ? tiling.pitch : 1);
    GlobalTensor<T> weights = global_tensor<T>(arguments.matrices)[first];
    if (block.only_reader) weights.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
    return {weights, tiling.pitch};
  }

  const FfnArguments& arguments_;
  const MoeExpertFfnTilingData& tiling_;
  TileRing& ring_;
  TPipe& pipe_;
};

}  // namespace moe_ascend
