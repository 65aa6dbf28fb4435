#include "moe_combine.h"

extern "C" __global__ __aicore__ void moe_combine(GM_ADDR expert_out, GM_ADDR expert_ids,
                                                  GM_ADDR weights, GM_ADDR y, GM_ADDR workspace,
                                                  GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(MoeCombineTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  (void)workspace;
  moe_ascend::run_combine({expert_out, expert_ids, weights, nullptr, y}, tiling_data);
}
