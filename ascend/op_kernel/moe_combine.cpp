#include "moe_combine.h"

extern "C" __global__ __aicore__ void moe_combine(GM_ADDR expert_out, GM_ADDR expert_ids,
                                                  GM_ADDR weights, GM_ADDR y, GM_ADDR workspace,
                                                  GM_ADDR tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(MoeCombineTilingData);
  GET_TILING_DATA(tiling_data, tiling);
  AscendC::AscendCUtils::SetOverflow(1);  // IEEE infinities, not saturation
  (void)workspace;
  AscendC::TPipe pipe;
  const moe_ascend::CombineArguments arguments{expert_out, expert_ids, weights, y};
  moe_ascend::Combiner<DTYPE_EXPERT_OUT, DTYPE_WEIGHTS, DTYPE_Y> combiner(arguments, tiling_data,
                                                                          pipe);
  combiner.run();
}
