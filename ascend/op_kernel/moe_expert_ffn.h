// The FFN, phase by phase. The two kinds of core meet at the barriers and in the rings.
//
//   Cube cores                    vector cores
//                                 int8, quantised: scale each token into the type's range
//                                 group tokens by expert
//   ------------------------------ barrier ------------------------------
//                     <- ring --  quantised: expand gate and up
//   A: gate and up    -- ring ->  activate, into the workspace
//                                 all but bfloat16: scale each row into the type's range
//   ------------------------------ barrier ------------------------------
//                     <- ring --  quantised: expand down
//   B: down           -- ring ->  scatter to expert_out
//
// For few tokens, the vector cores multiply quantised weights themselves, and the Cube cores only
// pass the barriers.
#pragma once

#include "moe_ffn_cube.h"
#include "moe_ffn_encode.h"
#include "moe_ffn_group.h"
#include "moe_ffn_vector.h"
#include "moe_quant_dot.h"
#include "moe_quant_panels.h"
#include "moe_quant_reorder.h"

// Scalar reads of GM pass through a private cache, which other cores' writes do not reach.
#define MOE_FORGET_CACHED_SCALARS(address)                                                 \
  DataCacheCleanAndInvalid<int32_t, CacheLine::ENTIRE_DATA_CACHE, DcciDst::CACHELINE_OUT>( \
      global_tensor<int32_t>(address))

namespace moe_ascend {

template <typename T, Weights weights>
__aicore__ inline void run_ffn_on_cube(const FfnStage& first, const FfnStage& second,
                                       FfnRings& rings, TPipe& pipe) {
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(first.arguments().workspace);
  CubeStage<T, weights>(first, rings, pipe).run();
  SyncAll<false>();
  CubeStage<T, weights>(second, rings, pipe).run();
  rings.tiles.drain();
}

template <Weights weights>
__aicore__ inline void reorder_inputs(const FfnStage& stage, TPipe& pipe) {
  if constexpr (weights == Weights::kExpanded) {
    if (!stage.reorders_inputs()) return;
    SyncAll();
    MOE_FORGET_CACHED_SCALARS(stage.arguments().workspace);
    pipe.Reset();
    RowReorderer reorderer(stage, pipe);
    reorderer.run();
  }
}

// Has a stage's sums made, and gives them to a Taker.
template <typename Taker, Weights weights>
__aicore__ inline void take_stage(const FfnStage& stage, FfnRings& rings, TPipe& pipe) {
  pipe.Reset();
  Taker taker(stage.arguments(), stage.tiling(), pipe);
  if constexpr (weights == Weights::kInPlace) {
    BlockWalk walk = stage.walk();
    for (Block block{}; walk.next(block);) take_block(taker, rings.tiles, block);
  } else if (stage.tiling().vector_rows == 0) {
    PanelWriter writer(stage, pipe);
    writer.run(taker, rings);
  } else {
    VectorMultiplier multiplier(stage, pipe);
    multiplier.run(taker, rings.tiles.own_slot());
  }
}

// Each phase divides UB anew.
template <typename T, Weights weights>
__aicore__ inline void run_ffn_on_vector(const FfnStage& first, const FfnStage& second,
                                         FfnRings& rings, TPipe& pipe) {
  const FfnArguments& arguments = first.arguments();
  const MoeExpertFfnTilingData& tiling = first.tiling();
  GM_ADDR workspace = arguments.workspace;
  GM_ADDR tokens = arguments.x;
  if constexpr (IsSameType<T, int8_t>::value || weights == Weights::kExpanded) {
    tokens = workspace + tiling.tokens_at;
    RowEncoder<T> encoder({arguments.x, tiling.x_type}, tiling.hidden, pipe);
    encoder.run(tokens, workspace + tiling.token_scales_at, tiling.slots / tiling.top_k);
    PipeBarrier<PIPE_ALL>();  // redundant: but only as the two phases happen to divide UB
    pipe.Reset();
  }
  TokenGrouper grouper(arguments, tokens, tiling, pipe);
  grouper.run();
  reorder_inputs<weights>(first, pipe);
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(workspace);

  take_stage<Activator, weights>(first, rings, pipe);
  if constexpr (!IsSameType<T, bfloat16_t>::value) {
    SyncAll();
    pipe.Reset();
    RowEncoder<T> encoder({workspace + tiling.unscaled_at, Element::kFloat32}, tiling.width, pipe);
    encoder.run(workspace + tiling.activations_at, workspace + tiling.row_scales_at, second.rows());
  }
  reorder_inputs<weights>(second, pipe);
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(workspace);

  take_stage<Scatterer, weights>(second, rings, pipe);
  rings.panels.drain();
}

template <typename T, Weights weights = Weights::kInPlace>
__aicore__ inline void run_ffn(const FfnArguments& arguments,
                               const MoeExpertFfnTilingData& tiling) {
  keep_infinities();
  TPipe pipe;
  FfnRings rings{TileRing(arguments.workspace, tiling.tile_rows * kSlotColumns * kSizeOf<float>),
                 PanelRing(arguments.workspace + tiling.panels_at, tiling.panel_bytes)};
  const FfnStage first(arguments, tiling, Stage::kGateAndUp);
  const FfnStage second(arguments, tiling, Stage::kDown);
  if ASCEND_IS_AIC {
    run_ffn_on_cube<T, weights>(first, second, rings, pipe);
  }
  if ASCEND_IS_AIV {
    run_ffn_on_vector<T, weights>(first, second, rings, pipe);
  }
}

}  // namespace moe_ascend
