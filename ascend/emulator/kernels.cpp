#include "emulator/kernels.h"

#include <tuple>

#include "kernel_operator.h"

#define JOIN_NAME(name, number) moe_sim_##name##_##number
#define ENTRY(name, number) JOIN_NAME(name, number)

// The toolkit defines one such macro for each tensor.
#define DTYPE_X std::tuple_element_t<0, std::tuple<DTYPES>>
#define DTYPE_WEIGHTS std::tuple_element_t<1, std::tuple<DTYPES>>
#define DTYPE_EXPERT_OUT std::tuple_element_t<2, std::tuple<DTYPES>>
#define DTYPE_Y std::tuple_element_t<3, std::tuple<DTYPES>>

#define VARIANT 0
#define DTYPES half, half, half, half
#include "emulator/variant.inc"

#define VARIANT 1
#define DTYPES half, float, half, half
#include "emulator/variant.inc"

#define VARIANT 2
#define DTYPES half, float, float, half
#include "emulator/variant.inc"

#define VARIANT 3
#define DTYPES bfloat16_t, bfloat16_t, bfloat16_t, bfloat16_t
#include "emulator/variant.inc"

#define VARIANT 4
#define DTYPES bfloat16_t, float, bfloat16_t, bfloat16_t
#include "emulator/variant.inc"

#define VARIANT 5
#define DTYPES bfloat16_t, float, float, bfloat16_t
#include "emulator/variant.inc"

#define VARIANT 6
#define DTYPES half, float, float, float
#include "emulator/variant.inc"

std::vector<ascend_sim::KernelVariant> ascend_sim::kernel_variants() {
  return {moe_sim_variant_0, moe_sim_variant_1, moe_sim_variant_2, moe_sim_variant_3,
          moe_sim_variant_4, moe_sim_variant_5, moe_sim_variant_6};
}
