// Compiles the three entries once more, under names that end in VARIANT.
#define moe_routing_top_k ENTRY(routing, VARIANT)
#define moe_expert_ffn ENTRY(expert_ffn, VARIANT)
#define moe_combine ENTRY(combine, VARIANT)

#include "op_kernel/moe_combine.cpp"
#include "op_kernel/moe_expert_ffn.cpp"
#include "op_kernel/moe_routing_top_k.cpp"

constexpr ascend_sim::KernelVariant ENTRY(variant, VARIANT){ascend_sim::kTypeOf<DTYPE_X>,
                                                            ascend_sim::kTypeOf<DTYPE_WEIGHTS>,
                                                            ascend_sim::kTypeOf<DTYPE_EXPERT_OUT>,
                                                            ascend_sim::kTypeOf<DTYPE_Y>,
                                                            moe_routing_top_k,
                                                            moe_expert_ffn,
                                                            moe_combine};

#undef moe_routing_top_k
#undef moe_expert_ffn
#undef moe_combine
#undef VARIANT
#undef DTYPES
