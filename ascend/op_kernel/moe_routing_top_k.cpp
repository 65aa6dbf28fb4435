#include "moe_routing_top_k.h"

extern "C" __global__ __aicore__ void moe_routing_top_k(GM_ADDR x, GM_ADDR w_gate,
                                                        GM_ADDR expert_ids, GM_ADDR weights,
                                                        GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(MoeRoutingTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  AscendC::AscendCUtils::SetOverflow(1);  // IEEE infinities, not saturation
  AscendC::TPipe pipe;
  const moe_ascend::RoutingArguments arguments{x, w_gate, expert_ids, weights,
                                               AscendC::GetUserWorkspace(workspace)};
  if ASCEND_IS_AIC {
    moe_ascend::compute_logits<DTYPE_X>(arguments, tiling_data, pipe);
  }
  if ASCEND_IS_AIV {
    moe_ascend::ExpertChooser<DTYPE_WEIGHTS> chooser(arguments, tiling_data, pipe);
    chooser.run();
  }
}
