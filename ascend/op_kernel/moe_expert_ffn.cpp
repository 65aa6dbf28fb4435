#include "moe_expert_ffn.h"

extern "C" __global__ __aicore__ void moe_expert_ffn(GM_ADDR x, GM_ADDR expert_ids, GM_ADDR weights,
                                                     GM_ADDR expert_weights, GM_ADDR expert_out,
                                                     GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(MoeExpertFfnTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  AscendC::AscendCUtils::SetOverflow(1);  // IEEE infinities, not saturation
  AscendC::TPipe pipe;
  const moe_ascend::FfnArguments arguments{
      x, expert_ids, weights, expert_weights, expert_out, AscendC::GetUserWorkspace(workspace)};
  if ASCEND_IS_AIC {
    moe_ascend::run_ffn_on_cube<DTYPE_X>(arguments, tiling_data, pipe);
  }
  if ASCEND_IS_AIV {
    moe_ascend::run_ffn_on_vector<DTYPE_X, DTYPE_WEIGHTS, DTYPE_EXPERT_OUT>(arguments, tiling_data,
                                                                            pipe);
  }
}
