#include "moe_expert_ffn.h"

extern "C" __global__ __aicore__ void moe_expert_ffn(GM_ADDR x, GM_ADDR expert_ids, GM_ADDR weights,
                                                     GM_ADDR expert_weights, GM_ADDR expert_out,
                                                     GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(MoeExpertFfnTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  const moe_ascend::ProjectionArguments stack{expert_weights};
  moe_ascend::run_ffn<DTYPE_X>({x, expert_ids, weights, stack, stack, stack, expert_out,
                                AscendC::GetUserWorkspace(workspace)},
                               tiling_data);
}
