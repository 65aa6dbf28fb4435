// The FFN, phase by phase. The two kinds of core meet at the barriers and in the ring.
//
//   Cube cores                    vector cores
//                                 int8: quantise the tokens
//                                 group tokens by expert
//   ------------------------------ barrier ------------------------------
//   A: gate and up    -- ring ->  activate, into the workspace
//                                 int8, float16: scale each row into the type's range
//   ------------------------------ barrier ------------------------------
//   B: down           -- ring ->  scatter to expert_out
#pragma once

#include "moe_ffn_cube.h"
#include "moe_ffn_encode.h"
#include "moe_ffn_group.h"
#include "moe_ffn_vector.h"

// Scalar reads of GM pass through a private cache, which other cores' writes do not reach.
#define MOE_FORGET_CACHED_SCALARS(address)                                                 \
  DataCacheCleanAndInvalid<int32_t, CacheLine::ENTIRE_DATA_CACHE, DcciDst::CACHELINE_OUT>( \
      global_tensor<int32_t>(address))

namespace moe_ascend {

template <typename T>
__aicore__ inline void run_ffn_on_cube(const FfnArguments& arguments,
                                       const MoeExpertFfnTilingData& tiling, TileRing& ring,
                                       TPipe& pipe) {
  FfnProjections<T> projections(arguments, tiling, ring, pipe);
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(arguments.workspace);
  projections.project_gate_and_up();
  SyncAll<false>();
  projections.project_down();
  ring.drain();
}

// Each phase divides UB anew.
template <typename T>
__aicore__ inline void run_ffn_on_vector(const FfnArguments& arguments,
                                         const MoeExpertFfnTilingData& tiling, TileRing& ring,
                                         TPipe& pipe) {
  GM_ADDR workspace = arguments.workspace;
  GM_ADDR tokens = arguments.x;
  if constexpr (IsSameType<T, int8_t>::value) {
    tokens = workspace + tiling.tokens_at;
    RowEncoder<T> encoder({arguments.x, tiling.x_type}, tiling.hidden, pipe);
    encoder.run(tokens, workspace + tiling.token_scales_at, tiling.slots / tiling.top_k);
    PipeBarrier<PIPE_ALL>();  // redundant: but only as the two phases happen to divide UB
    pipe.Reset();
  }
  TokenGrouper grouper(arguments, tokens, tiling, pipe);
  grouper.run();
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(workspace);

  pipe.Reset();
  Activator activator(arguments, tiling, pipe);
  activator.run(ring);
  if constexpr (!IsSameType<T, bfloat16_t>::value) {
    SyncAll();
    pipe.Reset();
    RowEncoder<T> encoder({workspace + tiling.unscaled_at, Element::kFloat32}, tiling.width, pipe);
    encoder.run(workspace + tiling.activations_at, workspace + tiling.row_scales_at,
                global_tensor<int32_t>(workspace + tiling.offsets_at).GetValue(tiling.experts));
  }
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(workspace);

  pipe.Reset();
  Scatterer scatterer(arguments, tiling, pipe);
  scatterer.run(ring);
}

template <typename T>
__aicore__ inline void run_ffn(const FfnArguments& arguments,
                               const MoeExpertFfnTilingData& tiling) {
  keep_infinities();
  TPipe pipe;
  TileRing ring(arguments.workspace, tiling.tile_rows * kSlotColumns);
  if ASCEND_IS_AIC {
    run_ffn_on_cube<T>(arguments, tiling, ring, pipe);
  }
  if ASCEND_IS_AIV {
    run_ffn_on_vector<T>(arguments, tiling, ring, pipe);
  }
}

}  // namespace moe_ascend
