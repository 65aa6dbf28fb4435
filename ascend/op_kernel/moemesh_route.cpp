#include "moe_routing_top_k.h"

extern "C" __global__ __aicore__ void moemesh_route(GM_ADDR x, GM_ADDR w_gate, GM_ADDR logit_bias,
                                                    GM_ADDR select_bias, GM_ADDR expert_ids,
                                                    GM_ADDR weights, GM_ADDR workspace,
                                                    GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(MoeRoutingTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  moe_ascend::run_routing<DTYPE_X>({x, w_gate, logit_bias, select_bias, expert_ids, weights,
                                    AscendC::GetUserWorkspace(workspace)},
                                   tiling_data);
}
