// The Cube cores' part of the FFN: a stage's projections, block by block, into the ring.
#pragma once

#include "moe_cube.h"
#include "moe_ffn_blocks.h"

namespace moe_ascend {

template <typename T, Weights weights>
class CubeStage {
 public:
  __aicore__ inline CubeStage(const FfnStage& stage, FfnRings& rings, TPipe& pipe)
      : stage_(stage), rings_(rings), pipe_(pipe) {}

  __aicore__ inline void run() {
    if constexpr (weights == Weights::kExpanded) {
      if (stage_.tiling().vector_rows == 0) project<true, CubeFormat::ND>();
    } else if (stage_.order() == Order::kByRow) {
      project<true, CubeFormat::ND>();
    } else if (stage_.order() != Order::kFractal) {
      project<false, CubeFormat::ND>();
    } else if constexpr (IsSameType<T, int8_t>::value) {
      project<false, CubeFormat::NZ>();
    }
  }

 private:
  using Sum = typename SumOf<T>::Type;

  // Of interleaved matrices, the two products take the first and the second half of the block's
  // mixed columns, and leave them side by side. The vector cores part them.
  template <bool by_row, CubeFormat format>
  __aicore__ inline void project() {
    Multiplier<T, by_row, format> multiplier(stage_.cube_tiling(), pipe_);
    const bool interleaved = stage_.order() == Order::kInterleaved;
    BlockWalk walk = stage_.walk();
    for (Block block{}; walk.next(block);) {
      const GlobalTensor<Sum> slot = rings_.tiles.acquire<Sum>();
      for (int32_t i = 0; i < stage_.projections(); ++i) {
        const FfnProjection projection = stage_.projection(i);
        const int32_t column =
            interleaved ? 2 * block.column + i * (block.columns - 1) : block.column;
        multiplier.multiply(
            {slot[interleaved ? i * block.columns : projection.slot_column], kSlotColumns},
            {stage_.rows_for<T>(projection, block.row), projection.inputs},
            weights_of(block, projection, column), {block.rows, block.columns, projection.inputs});
        if constexpr (weights == Weights::kExpanded) rings_.panels.release();
      }
      rings_.tiles.publish();
    }
    multiplier.finish();
  }

  // Weights that are read once bypass L2, where they would evict the activations and the ring.
  __aicore__ inline Matrix<T> weights_of(const Block& block, const FfnProjection& projection,
                                         int32_t column) {
    if constexpr (weights == Weights::kExpanded) {
      return {rings_.panels.take<T>(), projection.inputs};
    } else {
      const ProjectionTiling& tiling = projection.tiling;
      const int32_t step = tiling.order == Order::kByRow     ? tiling.pitch
                           : tiling.order == Order::kFractal ? projection.inputs
                                                             : 1;
      GlobalTensor<T> first = global_tensor<T>(
          projection.arguments.matrices)[tiling.start + block.expert * tiling.expert_stride +
                                         row_start(column, step)];
      if (block.only_reader) first.SetL2CacheHint(CacheMode::CACHE_MODE_DISABLE);
      return {first, tiling.pitch};
    }
  }

  const FfnStage& stage_;
  FfnRings& rings_;
  TPipe& pipe_;
};

}  // namespace moe_ascend
