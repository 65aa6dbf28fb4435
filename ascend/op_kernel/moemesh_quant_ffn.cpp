#include "moe_expert_ffn.h"

extern "C" __global__ __aicore__ void moemesh_quant_ffn(
    GM_ADDR x, GM_ADDR expert_ids, GM_ADDR up, GM_ADDR down, GM_ADDR gate, GM_ADDR input_weights,
    GM_ADDR gate_group_scales, GM_ADDR gate_bias, GM_ADDR gate_scale, GM_ADDR up_group_scales,
    GM_ADDR up_bias, GM_ADDR up_scale, GM_ADDR down_group_scales, GM_ADDR down_bias,
    GM_ADDR down_scale, GM_ADDR gate_zero_points, GM_ADDR gate_order, GM_ADDR up_zero_points,
    GM_ADDR up_order, GM_ADDR down_zero_points, GM_ADDR down_order, GM_ADDR expert_out,
    GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(MoeExpertFfnTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  moe_ascend::run_ffn<half, moe_ascend::Weights::kExpanded>(
      {x,
       expert_ids,
       input_weights,
       {gate, gate_group_scales, gate_bias, gate_scale, gate_zero_points, gate_order},
       {up, up_group_scales, up_bias, up_scale, up_zero_points, up_order},
       {down, down_group_scales, down_bias, down_scale, down_zero_points, down_order},
       expert_out,
       AscendC::GetUserWorkspace(workspace)},
      tiling_data);
}
