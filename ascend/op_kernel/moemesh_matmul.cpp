#include "moe_matmul.h"

extern "C" __global__ __aicore__ void moemesh_matmul(GM_ADDR x, GM_ADDR w, GM_ADDR y,
                                                     GM_ADDR workspace, GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  REGISTER_TILING_DEFAULT(MoeMatmulTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  (void)workspace;
  moe_ascend::run_matmul<DTYPE_X>(x, w, y, tiling_data);
}
