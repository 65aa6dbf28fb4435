#include "moe_expert_ffn.h"

extern "C" __global__ __aicore__ void moemesh_ffn(
    GM_ADDR x, GM_ADDR expert_ids, GM_ADDR up, GM_ADDR down, GM_ADDR gate, GM_ADDR input_weights,
    GM_ADDR gate_row_scales, GM_ADDR gate_bias, GM_ADDR gate_scale, GM_ADDR up_row_scales,
    GM_ADDR up_bias, GM_ADDR up_scale, GM_ADDR down_row_scales, GM_ADDR down_bias,
    GM_ADDR down_scale, GM_ADDR expert_out, GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(MoeExpertFfnTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  moe_ascend::run_ffn<DTYPE_UP>({x,
                                 expert_ids,
                                 input_weights,
                                 {gate, gate_row_scales, gate_bias, gate_scale},
                                 {up, up_row_scales, up_bias, up_scale},
                                 {down, down_row_scales, down_bias, down_scale},
                                 expert_out,
                                 AscendC::GetUserWorkspace(workspace)},
                                tiling_data);
}
