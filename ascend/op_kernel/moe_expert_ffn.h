// MoeExpertFfn, phase by phase. The two kinds of core meet at the barriers and in the ring.
//
//   Cube cores                    vector cores
//                                 group tokens by expert
//   ------------------------------ barrier ------------------------------
//   A: gate and up    -- ring ->  SwiGLU into the workspace; level scales
//   ------------------------------ barrier ------------------------------
//   B: down           -- ring ->  scatter to expert_out
#pragma once

#include "moe_ffn_cube.h"
#include "moe_ffn_group.h"
#include "moe_ffn_vector.h"

// Scalar reads of GM pass through a private cache, which other cores' writes do not reach.
#define MOE_FORGET_CACHED_SCALARS(address)                                                 \
  DataCacheCleanAndInvalid<int32_t, CacheLine::ENTIRE_DATA_CACHE, DcciDst::CACHELINE_OUT>( \
      global_tensor<int32_t>(address))

namespace moe_ascend {

template <typename T>
__aicore__ inline void run_ffn_on_cube(const FfnArguments& arguments,
                                       const MoeExpertFfnTilingData& tiling, TPipe& pipe) {
  FfnProjections<T> projections(arguments, tiling, pipe);
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(arguments.workspace);
  projections.project_gate_and_up();
  SyncAll<false>();
  projections.project_down();
}

template <typename T, typename Weight, typename Out>
__aicore__ inline void run_ffn_on_vector(const FfnArguments& arguments,
                                         const MoeExpertFfnTilingData& tiling, TPipe& pipe) {
  using Epilogues = FfnEpilogues<T, Weight, Out>;
  TokenGrouper<T, Out> grouper(arguments, tiling, pipe);
  grouper.run();
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(arguments.workspace);

  pipe.Reset();
  Epilogues epilogues(arguments, tiling, pipe);
  epilogues.activate();
  if constexpr (Epilogues::kScaled) {
    SyncAll();
    MOE_FORGET_CACHED_SCALARS(arguments.workspace);
    epilogues.level_scales();
  }
  SyncAll<false>();
  MOE_FORGET_CACHED_SCALARS(arguments.workspace);
  epilogues.scatter();
}

}  // namespace moe_ascend
